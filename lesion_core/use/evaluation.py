"""Scoring a saved model on outside images, without those that it has seen."""

from collections.abc import Sequence
from typing import Any

from lesion_core.catalog.identity import token, with_groups
from lesion_core.catalog.join import join_files
from lesion_core.errors import LesionError
from lesion_core.evaluation.assessment import in_depth
from lesion_core.learning.dataset import classes_of, grouping
from lesion_core.learning.split import Ledger
from lesion_core.recipes.schema import Split
from lesion_core.report.summary import headline, small_class_notes
from lesion_core.store.locations import Location, several
from lesion_core.use.prediction import (
    Progress,
    find_images,
    open_model,
    predict_files,
    unchecked_ids,
    with_some_rows,
)


def evaluate(
    images: Sequence[Location] | Location,
    tables: Sequence[Location] | Location,
    model: Location,
    progress: Progress | None = None,
) -> dict[str, Any]:
    opened, workspace = open_model(model)
    files, failed = find_images(several(images))
    catalog = join_files(files, several(tables))
    # The challenge's test sets have no lesion ids, and share no lesion with its training set.
    if "training" in catalog.unlinked.partition(" beside ")[2].lower():
        raise LesionError(
            "Without lesion ids, other pictures of the model's training lesions would be scored as "
            f"new. Put {catalog.unlinked}, or give it as --metadata."
        )
    class_of = {
        label.casefold(): name
        for name, labels in zip(opened.classes, opened.card["labels"], strict=True)
        for label in (name, *labels)
    }
    given = catalog.images["label"]
    rows = catalog.images.assign(label=classes_of(given, class_of))
    foreign = given[(given != "") & (rows["label"] == "")].value_counts().to_dict()
    rows = rows[rows["label"] != ""]
    if rows.empty:
        hint = " ".join(catalog.notes[:1]) or f"The labels are {list(foreign)[:10]}."
        raise LesionError(f"No image has one of the model's classes, {opened.classes}. {hint}")
    predictions = with_some_rows(
        predict_files(opened, [files[at] for at in rows.index], rows, workspace, progress)
    )
    rows = rows[rows["url"].isin([file.url for file in predictions.files])]
    rows = with_groups(rows, dict(zip(rows["content"], predictions.fingerprints, strict=True)))
    seen = predictions.seen
    if workspace:  # unlike a model, it also knows the training patients
        roles = Ledger(workspace, Split(**opened.card["provenance"]["recipe"]["split"])).roles
        patients = (
            [token(link) for link in links if link.startswith("patient:")]
            for links in rows["links"]
        )
        seen = seen | [any(roles.get(tie, "test") != "test" for tie in own) for own in patients]
    seen = rows["group"].isin(rows["group"][seen]).to_numpy()
    keep = ~seen & ~rows.duplicated(["content", "label"]).to_numpy()
    if not keep.any():
        raise LesionError(
            f"The model was trained or chosen on all {len(rows)} images or their lesions, so they "
            "cannot show how it does on new ones."
        )
    rows = rows[keep]
    figures = in_depth(rows, opened.classes, opened.rule, predictions.scores[keep])
    data = {"images": len(rows), "lesions": rows["group"].nunique()} | grouping(rows)
    notes = catalog.notes + small_class_notes(figures["too_small"])
    if seen.any():
        notes.append(f"{seen.sum()} images were left out: the model has seen them or their lesion.")
    if foreign:
        notes.append(f"Left out, as the model has no such class: {foreign}.")
    text = headline(figures["test"], opened.classes, data["lesions"], data)
    return {
        "headline": f"{text} {unchecked_ids(opened, rows)}".strip(),
        "balanced_accuracy": figures["test"]["balanced_accuracy"]["value"],
        "model": opened.id,
        **data,
        "left_out": {
            "seen": int(seen.sum()),
            "unlabelled": int((given == "").sum()),
            "other_classes": foreign,
        },
        "unfamiliar": int(predictions.unfamiliar[keep].sum()),
        "poor_quality": int(predictions.poor_quality[keep].sum()),
        "failed": [failure._asdict() for failure in failed + predictions.failed],
        "notes": notes,
        **figures,
    }
