"""What a user asks of a workspace, and the checks that it must pass before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from lesion_core.catalog.collection import Collection
from lesion_core.catalog.frames import Tables, files_and_frames
from lesion_core.catalog.identity import check_ids, check_split
from lesion_core.errors import LesionError
from lesion_core.recipes.loading import Changes
from lesion_core.recipes.schema import Recipe
from lesion_core.store.history import History
from lesion_core.store.locations import Location, several
from lesion_core.store.setup import Frame
from lesion_core.store.workspace import Workspace
from lesion_core.use.snapshot import Snapshot

Goal = Literal["extract", "train", "run", "schedule", "crossval"]


class Folding(NamedTuple):
    """A cross-validation: in so many folds, or in one for each value of the column `by`."""

    folds: int
    by: str | None


@dataclass(frozen=True)
class Request:
    goal: Goal = "run"
    images: Sequence[Location] = ()
    labels: Sequence[Location] = ()
    metadata: Sequence[Location] = ()
    frames: Sequence[Frame] = ()  # DataFrames of either
    masks: Sequence[Location] = ()
    changes: Changes = field(default_factory=Changes)
    relearn: bool = False
    folding: Folding | None = None

    @classmethod
    def of(
        cls,
        goal: Goal,
        images: Any = None,
        labels: "Tables | None" = None,
        metadata: "Tables | None" = None,
        masks: Any = None,
        relearn: bool = False,
        folds: int | None = None,
        by: str | None = None,
        **changes: Any,
    ) -> "Request":
        """From the keywords of `lesionflow.run`."""
        labels, metadata, frames = files_and_frames(labels, metadata)
        images, masks = ([] if given is None else several(given) for given in (images, masks))
        if folds is not None and by is not None:
            raise LesionError("Give either --folds or --by.")
        folding = Folding(5 if folds is None else folds, by) if goal == "crossval" else None
        change = replace(Changes.of(**changes), compare_encoders=bool(folding))
        return cls(goal, images, labels, metadata, frames, masks, change, relearn, folding)


def take_snapshot(workspace: Workspace, request: Request) -> Snapshot:
    """The workspace as the request would leave it. Nothing is saved."""
    collection = Collection(workspace)
    if request.goal == "train" or (request.folding and not request.images):
        collection.update_known()
    else:
        collection.update(request.images)
    collection.add_masks(request.masks)
    if request.goal != "extract":
        collection.read_tables([*request.labels, *request.metadata], request.frames)

    def accepted_labels(recipe: Recipe) -> set[str] | None:
        return _accepted_labels(workspace, recipe) if request.goal == "schedule" else None

    remembered = collection.setup.recipe
    snapshot = Snapshot.of(collection, request.changes, request.labels, accepted_labels)
    if request.folding and remembered:  # an experiment must not change what a schedule trains
        collection.setup.recipe = remembered
    return snapshot


def _accepted_labels(workspace: Workspace, recipe: Recipe) -> set[str]:
    """The labels that a person has let in: by the recipe, or by training on them."""
    from lesion_core.store.layout import CARD
    from lesion_core.use.card import read_card

    history, labels = History(workspace), set(recipe.class_of)
    for name in filter(None, {history.current, history.newest}):
        if (folder := workspace.models / name).exists(CARD):
            labels.update(*read_card(folder).labels)
    return labels


def check_labels(snapshot: Snapshot, uses_split: bool = True) -> None:
    """Refuse now what would make training fail after hours of extraction."""
    from lesion_core.evaluation.slices import slices_of
    from lesion_core.learning.dataset import classes_of, ordered_classes
    from lesion_core.learning.referral import check_named

    catalog, recipe = snapshot.catalog(), snapshot.recipe
    images, classes = catalog.images, classes_of(catalog.images["label"], recipe.class_of)
    if not (labelled := classes != "").any():
        hint = " ".join(catalog.notes[:2]) or "Give --labels CSV, or keep a folder for each class."
        if labels := sorted(set(images["label"]) - {""}):
            classes = ", ".join(recipe.classes) or "any but UNK"
            hint = f"The images have {', '.join(labels[:10])}, and the recipe takes {classes}."
        raise LesionError(f"No image has a label to learn from. {hint}")
    if catalog.unlinked:
        raise LesionError(
            "Many of these images show the same lesion, and without lesion ids a lesion would be "
            f"both trained and tested on. Put {catalog.unlinked}, or give it as --metadata."
        )
    if len(labels := images["label"][labelled].unique()) < 2:
        raise LesionError(f"Training needs two classes, and all are {labels[0]}.")
    check_named(ordered_classes(set(classes[labelled]), recipe), recipe.classes, recipe.refer)
    check_ids(images[labelled])
    check_split(images, labelled & ~images["split_by_folder"] & uses_split)
    slices_of(catalog, recipe.slices)
    for system in recipe.systems:
        if system.classifier.startswith("sklearn."):
            from lesion_core.learning.classifiers import try_estimator

            try_estimator(system)
