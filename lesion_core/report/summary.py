"""Everything that the report shows, as the values of `metrics.json`. None of it names anyone."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from lesion_core.evaluation.assessment import FEWEST_LESIONS, Assessed, in_depth
from lesion_core.learning.dataset import grouping, stored_rows
from lesion_core.learning.reducers import embed, principal_axes, standardiser
from lesion_core.learning.split import ROLES
from lesion_core.report.words import referral_in_words
from lesion_core.store.history import History, now
from lesion_core.store.results import ResultSet

if TYPE_CHECKING:
    from lesion_core.pipeline.study import Study

_MAP_ROWS = 1200


def headline(test: dict[str, Any], classes: list[str], lesions: int, data: dict[str, Any]) -> str:
    figure = test["balanced_accuracy"]
    scored = sum(own["images"] > 0 for own in test["classes"].values())
    of = f"{scored}" if scored == len(classes) else f"{scored} of {len(classes)}"
    kind = "pictures" if data["grouped_by"] == "picture" else "lesions"
    synthetic = "synthetic " if is_synthetic(classes) else ""
    text = (
        f"Balanced accuracy {figure['value']:.3f} (95% interval {figure['low']:.3f} to "
        f"{figure['high']:.3f}) on {lesions:,} held-out {synthetic}{kind} in {of} classes."
    )
    if data["grouped_by"] != "lesion":
        which = "The images" if kind == "pictures" else f"{data['without_lesion_id']:,} images"
        text += (
            f" {which} have no lesion or patient id, so are grouped by picture: if a lesion was "
            "photographed twice, the figure is too high."
        )
    return text


def is_synthetic(classes: list[str]) -> bool:
    return all(name.startswith("synthetic") for name in classes)


def small_class_notes(too_small: dict[str, int]) -> list[str]:
    return [
        f"{name} is too small to evaluate: it has {count} test lesions, fewer than {FEWEST_LESIONS}"
        + (", and its recall in the average is a rough one." if count else ", so is in no average.")
        for name, count in too_small.items()
    ]


def summarise(study: "Study", assessed: list[dict[str, Assessed]]) -> dict[str, Any]:
    """`assessed` is the leak-free systems, then those under the paper's protocol, if any."""
    from lesion_core.pipeline.assembly import choose, provenance

    dataset, recipe, systems = study.dataset, study.recipe, assessed[0]
    chosen, test = choose(systems), dataset.part("test")
    depth = in_depth(
        test, dataset.classes, systems[chosen].rule, systems[chosen].scores[-len(test) :]
    )
    data: dict[str, Any] = grouping(study.split) | {
        "synthetic": is_synthetic(dataset.classes),
        "unlabelled": int((study.images["label"] == "").sum()),
        "split": {
            role: {
                "images": len(rows := dataset.part(role)),
                "lesions": rows["group"].nunique(),
                "classes": {name: int((rows["label"] == name).sum()) for name in dataset.classes},
            }
            for role in ROLES
        },
    }
    notes = small_class_notes(depth["too_small"])
    referred = [dataset.classes[at] for at in systems[chosen].rule["referred"]]
    others = study.images.drop(study.split.index)["label"]
    if left_out := others[others != ""].value_counts().to_dict():
        notes.append(f"Left out, as the recipe has no such class: {left_out}.")
    if torn := int(dataset.rows["content"].duplicated().sum()):
        notes.append(f"{torn} pictures stand under two names with different labels; both count.")
    notes += [f"{new} stands in for {old}." for old, new in recipe.swapped.items()]
    notes += [note for lesson in study.lessons_used() for note in lesson["notes"]]
    notes += [note for system in systems.values() for note in system.figures["notes"]]
    text = headline(depth["test"], dataset.classes, data["split"]["test"]["lesions"], data)
    if recipe.refit:
        text += (
            " The saved model was then trained again on all labelled lesions: these figures are "
            f"those of its predecessor, {study.evaluated_id()}."
        )
    ranked = sorted(systems.values(), key=lambda own: own.figures["validation"]["balanced_loss"])
    return {
        "model": study.model_id(),
        "created": now(),
        "headline": text,
        "balanced_accuracy": depth["test"]["balanced_accuracy"]["value"],
        "classes": dataset.classes,
        "referred_classes": referred,
        "referral": referral_in_words(dataset.classes, referred),
        "data": data,
        "notes": list(dict.fromkeys(notes)),
        "chosen": {"name": chosen} | depth,
        "systems": [system.figures for system in ranked],
        "paper_protocol": [system.figures for other in assessed[1:] for system in other.values()],
        "map": _map(study),
        "previous": _previous(study),
        "seconds": {"stages": dict(study.job.seconds), "workers": dict(study.job.worker_seconds)},
        "provenance": provenance(study),
    }


def _map(study: "Study") -> dict[str, Any]:
    """A t-SNE map of some of the images, with rare classes kept whole."""
    rows = study.dataset.rows
    rows = rows.iloc[np.argsort(rows.groupby("label").cumcount(), kind="stable")[:_MAP_ROWS]]
    name, key = next(iter(study.specs.columns().items()))
    values = ResultSet(study.workspace.results(key)).values(stored_rows(rows))
    standard = standardiser(values)
    values = (values - standard["mean"]) / standard["scale"]
    points = embed(values @ principal_axes(values, 50, seed=0)[0]).astype(float).round(2)
    return {"features": name, "points": points.tolist(), "labels": rows["label"].tolist()}


def _previous(study: "Study") -> dict[str, Any] | None:
    name = History(study.workspace).current
    found = study.workspace.reports.read_many([f"{name}/metrics.json"])
    if not found or name == study.model_id():
        return None
    try:
        metrics = json.loads(found.popitem()[1])
        chosen, split = metrics["chosen"], metrics["data"]["split"]
        return {"model": name, "name": chosen["name"], "test": chosen["test"], "split": split}
    except (ValueError, KeyError):  # a damaged report must not keep a new one from being written
        return None
