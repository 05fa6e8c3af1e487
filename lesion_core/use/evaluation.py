"""Scoring saved models on outside images, without those that they have seen."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lesion_core.catalog.frames import Tables
from lesion_core.catalog.identity import Grouping, count, count_groups
from lesion_core.catalog.join import Catalog, join_files
from lesion_core.errors import LesionError
from lesion_core.evaluation.assessment import Answers, in_depth
from lesion_core.evaluation.comparisons import compare
from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.slices import slices_of
from lesion_core.evaluation.words import headline, small_class_notes
from lesion_core.learning.dataset import classes_of
from lesion_core.learning.decision import Answer
from lesion_core.recipes.diagnoses import class_name
from lesion_core.store.locations import Location
from lesion_core.use import prediction
from lesion_core.use.model import Model
from lesion_core.use.outside import Outside

_MOST_UNMAPPED = 0.1


class Evaluated(dict[str, Any]):
    """What `--json` prints, with the rows and answers behind it as attributes."""

    model: Model
    rows: pd.DataFrame
    answers: dict[str, Answers]  # by model, in the order of the first one's classes
    public_notes: list[str]  # those that name no image


def evaluate(
    images: prediction.Images,
    labels: Tables = (),
    model: Model | Location | None = None,
    *,
    metadata: Tables = (),
    workspace: Location | None = None,
    against: Model | Location | Sequence[Model | Location] = (),
    map: Mapping[str, str] | None = None,
    slices: Sequence[str] = (),
    progress: prediction.Progress | None = None,
) -> Evaluated:
    """The figures of `lesionflow.evaluate`, which describes the parameters. Nothing is written."""
    model, store = prediction.open_model(model, workspace)
    others = [against] if isinstance(against, Model | str | os.PathLike) else against
    opened = [(model, store), *(prediction.open_model(other, None) for other in others)]
    _require_comparable([own for own, _ in opened])
    files, failed = prediction.find_images(images)
    catalog = join_files(files, labels, metadata)
    sliced = slices_of(catalog, [slices] if isinstance(slices, str) else slices)
    rows, foreign = _in_classes(catalog, model, map or {})
    scored: list[tuple[Model, pd.DataFrame]] = []
    seen, caveats = np.zeros(len(rows), bool), []
    for own, own_store in reversed(opened):  # so that the first model's groups are kept
        outside = Outside(own)
        chosen = [files[index] for index in rows.index]
        found = prediction.predict_files(own, chosen, rows, own_store, progress, outside.results)
        readable = rows["url"].isin([file.url for file in prediction.with_some_rows(found).files])
        rows, by_this = outside.grouped(rows[readable])
        seen = by_this | seen[readable]
        scored.append((own, pd.DataFrame(found.scores, rows.index)))
        failed += found.failed
        caveats += [prediction.unchecked_ids(own, rows), outside.caveat]
    if not (keep := ~seen & ~rows.duplicated(["content", "label"]).to_numpy()).any():
        raise LesionError(
            f"The model was trained or chosen on all {len(rows)} images or their lesions, so they "
            "cannot show how it does on new ones."
        )
    rows, answers = rows[keep], {}
    for own, scores in reversed(scored):
        given = Answers.of(own.rule, scores.loc[rows.index].to_numpy(), rows)
        answers[own.id] = Answers(*(_reordered(one, own.classes, model.classes) for one in given))
    evaluation = in_depth(rows, model.classes, model.rule.referred, answers[model.id], sliced)
    truth, grouping = pd.Index(model.classes).get_indexer(rows["label"]), Grouping.of(rows)
    decisions = {name: own.alone.decisions for name, own in answers.items()}
    notes = small_class_notes(evaluation.too_small) + model.notes
    if seen.any():
        who = "a model" if others else "the model"
        notes.append(f"{seen.sum()} images were left out: {who} has seen them or their lesion.")
    if foreign:  # their labels may be folders that are named after patients
        notes.append(
            f"{sum(foreign.values()):,} images were left out: the model lacks their class."
        )
    text = dict.fromkeys(filter(None, [headline(evaluation.test, rows, grouping), *caveats]))
    unlabelled = int((catalog.images["label"] == "").sum())
    result = Evaluated(
        headline=" ".join(text),
        balanced_accuracy=evaluation.test.balanced_accuracy.value,
        model=model.id,
        **count(rows) | grouping._asdict() | {"groups": count_groups(rows)},
        left_out={"seen": int(seen.sum()), "unlabelled": unlabelled, "other_classes": foreign},
        unfamiliar=int(found.unfamiliar[keep].sum()),
        poor_quality=int(found.poor_quality[keep].sum()),
        failed=[failure._asdict() for failure in failed],
        notes=catalog.notes + notes + [f"Their labels are: {foreign}."] * bool(foreign),
        comparisons=[
            c.model_dump() for c in compare(truth, decisions, ClusterBootstrap(rows["group"]))
        ],
        **evaluation.model_dump(mode="json"),
    )
    result.model, result.rows, result.answers = model, rows, answers
    result.public_notes = notes
    return result


def _require_comparable(models: list[Model]) -> None:
    if len({model.id for model in models}) < len(models):
        raise LesionError("--against names a model twice. Give another model's folder.")
    for other in models[1:]:
        if set(other.classes) != set(models[0].classes):
            raise LesionError(
                f"Models can be compared only if they have the same classes. {models[0].id} has "
                f"{', '.join(models[0].classes)}, and {other.id} has {', '.join(other.classes)}."
            )


def _reordered(answer: Answer, classes: list[str], wanted: list[str]) -> Answer:
    order = pd.Index(classes).get_indexer(wanted)
    decisions = np.argsort(order)[answer.decisions]
    return Answer(
        decisions, answer.probabilities[:, order], answer.balanced[:, order], answer.refer
    )


def _in_classes(
    catalog: Catalog, model: Model, mapping: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, int]]:
    """The rows that have one of the model's classes, and the number with each other label."""
    if catalog.unlinked:
        raise LesionError(
            "Without lesion ids, other pictures of the model's training lesions would be scored as "
            f"new. Put {catalog.unlinked}, or give it as --metadata."
        )
    gathered, given, classes = (
        model.card.labels_of,
        catalog.images["label"],
        ", ".join(model.classes),
    )
    own = {label.casefold(): name for name in gathered for label in (name, *gathered[name])}
    class_of = dict(own)
    for old, new in mapping.items():
        if not (name := own.get(class_name(new).casefold(), "")) and new:
            raise LesionError(f"--map {old}={new}: the model has no such class. Allowed: {classes}")
        class_of[class_name(old).casefold()] = name
    rows = catalog.images.assign(label=classes_of(given, class_of))
    foreign = given[(given != "") & (rows["label"] == "")].value_counts().to_dict()
    rows = rows[rows["label"] != ""]
    unmapped = [name for name in foreign if name.casefold() not in class_of and name != "UNK"]
    lost, lacking = sum(map(foreign.get, unmapped)), set(model.classes) - set(rows["label"])
    # Other names for its own classes would give a figure for a few of them, or none.
    if lacking and lost > _MOST_UNMAPPED * (lost + len(rows)):
        first = (
            f"{lost:,} images have labels that are not among"
            if len(rows)
            else "No image has one of"
        )
        raise LesionError(
            f"{first} the model's classes: {classes}. Their labels are {', '.join(unmapped[:20])}. "
            f"Say what each means, as in --map {shlex.quote(f'{unmapped[0]}={min(lacking)}')}. "
            "With nothing after the =, those images are left out."
        )
    if rows.empty:
        hint = " ".join(catalog.notes[:1]) or "Give --labels."
        raise LesionError(f"No image has one of the model's classes: {classes}. {hint}")
    return rows, foreign
