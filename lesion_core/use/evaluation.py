"""Scoring a saved model on outside images, without those that it has seen."""

from typing import Any

from lesion_core.catalog.frames import Tables
from lesion_core.catalog.identity import Grouping, count_groups
from lesion_core.catalog.join import join_files
from lesion_core.errors import LesionError
from lesion_core.evaluation.assessment import in_depth
from lesion_core.evaluation.words import headline, small_class_notes
from lesion_core.learning.dataset import classes_of
from lesion_core.store.locations import Location
from lesion_core.use import prediction
from lesion_core.use.model import Model
from lesion_core.use.outside import Outside


def evaluate(
    images: prediction.Images,
    labels: Tables = (),
    model: Model | Location | None = None,
    *,
    metadata: Tables = (),
    workspace: Location | None = None,
    progress: prediction.Progress | None = None,
) -> dict[str, Any]:
    """Score a saved model on labelled images, as `lesion evaluate` does.

    Images that the model has seen are left out, with the rest of their groups.

    Parameters
    ----------
    images
        Folders, zips, files or `s3://` URLs: one, or a list.
    labels
        CSV files or DataFrames. Without any, the folders' names are the labels.
    model
        A `Model`, a model's folder, or a workspace for its current model.
    metadata
        CSV files or DataFrames with lesion ids, age, sex and site.
    workspace
        In place of `model`: a workspace, for its current model.
    progress
        A function that is called with the number of images done, and of all.

    Returns
    -------
    dict
        What `--json` prints: `headline`, `balanced_accuracy`, `test` (each metric with its
        interval), `slices`, `left_out`, `notes` and more.

    Examples
    --------
    >>> result = lesionflow.evaluate("other-hospital", "their-labels.csv", workspace="study")
    >>> print(result["headline"])
    """
    model, store = prediction.open_model(model, workspace)
    files, failed = prediction.find_images(images)
    catalog = join_files(files, labels, metadata)
    if catalog.unlinked:
        raise LesionError(
            "Without lesion ids, other pictures of the model's training lesions would be scored as "
            f"new. Put {catalog.unlinked}, or give it as --metadata."
        )
    gathered = model.card.labels_of
    class_of = {label.casefold(): name for name in gathered for label in (name, *gathered[name])}
    given = catalog.images["label"]
    rows = catalog.images.assign(label=classes_of(given, class_of))
    foreign = given[(given != "") & (rows["label"] == "")].value_counts().to_dict()
    if (rows := rows[rows["label"] != ""]).empty:
        hint = f"Their labels are {', '.join(list(foreign)[:10])}." if foreign else "Give --labels."
        raise LesionError(
            f"No image has one of the model's classes: {', '.join(model.classes)}. "
            + " ".join(catalog.notes[:1] or [hint])
        )
    outside = Outside(model)
    found = prediction.predict_files(
        model, [files[n] for n in rows.index], rows, store, progress, outside.results
    )
    rows = rows[rows["url"].isin([file.url for file in prediction.with_some_rows(found).files])]
    rows, seen = outside.grouped(rows)
    if not (keep := ~seen & ~rows.duplicated(["content", "label"]).to_numpy()).any():
        raise LesionError(
            f"The model was trained or chosen on all {len(rows)} images or their lesions, so they "
            "cannot show how it does on new ones."
        )
    rows = rows[keep]
    evaluation = in_depth(rows, model.classes, model.rule, found.scores[keep])
    lesions, grouping = rows["group"].nunique(), Grouping.of(rows)
    notes = catalog.notes + small_class_notes(evaluation.too_small)
    if seen.any():
        notes.append(f"{seen.sum()} images were left out: the model has seen them or their lesion.")
    if foreign:
        notes.append(f"Left out, as the model has no such class: {foreign}.")
    text = headline(evaluation.test, lesions, grouping)
    unlabelled = int((given == "").sum())
    return {
        "headline": " ".join(
            filter(None, [text, prediction.unchecked_ids(model, rows), outside.caveat])
        ),
        "balanced_accuracy": evaluation.test.balanced_accuracy.value,
        "model": model.id,
        "images": len(rows),
        "lesions": lesions,
        **grouping._asdict(),
        "groups": count_groups(rows),
        "left_out": {"seen": int(seen.sum()), "unlabelled": unlabelled, "other_classes": foreign},
        "unfamiliar": int(found.unfamiliar[keep].sum()),
        "poor_quality": int(found.poor_quality[keep].sum()),
        "failed": [failure._asdict() for failure in failed + found.failed],
        "notes": notes,
        **evaluation.model_dump(mode="json"),
    }
