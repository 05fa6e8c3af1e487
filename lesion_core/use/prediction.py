"""A saved model on any images, through the code and encoders that made its training features."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.catalog.listing import Failure, File, existing, ids_of, list_files
from lesion_core.encoders.spec import FACTS
from lesion_core.errors import LesionError
from lesion_core.extraction.gather import gather
from lesion_core.learning.decision import Answer, answer, patient_codes
from lesion_core.recipes.diagnoses import ISIC_2018_CLASSES, ISIC_CLASSES
from lesion_core.store.folder import Folder
from lesion_core.store.history import History
from lesion_core.store.layout import MARKER
from lesion_core.store.locations import Location, several
from lesion_core.store.workspace import Workspace
from lesion_core.use.model import Model

log = logging.getLogger(__name__)
Progress = Callable[[int, int], None]
_DOUBT = 0.8
_WORTH_LOOKING_UP = 8  # fewer images are computed sooner than a large store is indexed


def open_model(location: Location) -> tuple[Model, Workspace | None]:
    """A model's folder, or a workspace for its current model."""
    if not Folder(location).exists(MARKER):
        return Model(location), None
    workspace = Workspace(location)
    return Model(History(workspace).current_folder().url), workspace


def find_images(images: Sequence[Location]) -> tuple[list[File], list[Failure]]:
    listing = list_files(urls := existing(images))
    if not listing.files and not listing.failed:
        raise LesionError(f"There are no images in {', '.join(urls)}.")
    return listing.files, listing.failed


@dataclass
class Predictions:
    """A row for each image that could be read."""

    model: Model
    files: list[File]
    ids: list[str]
    scores: np.ndarray
    unknown: np.ndarray
    seen: np.ndarray
    poor_quality: np.ndarray  # too blurred or small to judge
    fingerprints: list[bytes]
    codes: dict[str, np.ndarray] | None = None
    failed: list[Failure] = field(default_factory=list)

    @property
    def answer(self) -> Answer:
        return answer(self.model.rule, self.scores, self.codes)

    @property
    def unfamiliar(self) -> np.ndarray:
        return self.unknown >= 0.5

    def columns(self) -> dict[str, Any]:
        """`pandas.DataFrame(predictions.columns())` is the table that `lesion predict` writes."""
        given, classes = self.answer, self.model.classes
        # Calibration does not hold for a flagged image, so little of its confidence is shown.
        doubt = _DOUBT * self.unfamiliar[:, None]
        flat = (1 - doubt) * given.probabilities + doubt / len(classes)
        columns = {"image": self.ids, "prediction": [classes[at] for at in given.decisions]}
        flags = {
            "unfamiliar": self.unfamiliar,
            "seen": self.seen,
            "poor_quality": self.poor_quality,
        }
        if given.refer is not None:
            flags = {"refer": given.refer | self.unfamiliar | self.poor_quality} | flags
        names = [f"p_{name}" if name in columns | flags else name for name in classes]
        return columns | dict(zip(names, flat.T, strict=True)) | flags

    def isic_columns(self) -> dict[str, Any]:
        """The challenge's file. Its scorer takes the arg-max, and counts a tie as wrong."""
        given, labels = self.answer, self.model.card["labels"]
        codes = [own[0] if len(own) == 1 else "" for own in labels]
        order = ISIC_2018_CLASSES if "AKIEC" in codes else ISIC_CLASSES  # ISIC 2018 has no UNK
        if foreign := [
            c for c, code in zip(self.model.classes, codes, strict=True) if code not in order
        ]:
            raise LesionError(f"--format isic has no column for the class {foreign[0]}.")
        rows = np.arange(len(self.ids))
        values = given.balanced * (1 - 1e-6)
        values[rows, given.decisions] += 1e-6
        columns = {"image": self.ids} | {code: np.zeros(len(rows)) for code in order}
        columns |= dict(zip(codes, values.T, strict=True))
        if "AKIEC" in codes:
            return columns
        # Below the least that a decision can have, so that the score's order is kept whole.
        return columns | {"UNK": self.unknown / (len(codes) + 1)}

    def csv(self, isic: bool = False) -> bytes:
        return csv_bytes(self.isic_columns() if isic else self.columns())


def predict(
    images: Sequence[Location] | Location,
    model: Location,
    metadata: Sequence[Location] | Location = (),
    progress: Progress | None = None,
) -> Predictions:
    """`model` is a model's folder or a workspace. `metadata` has age, sex, site or lesion ids."""
    opened, workspace = open_model(model)
    return predict_listed(opened, workspace, *find_images(several(images)), metadata, progress)


def predict_listed(
    opened: Model,
    workspace: Workspace | None,
    files: list[File],
    failed: list[Failure],
    metadata: Sequence[Location] | Location,
    progress: Progress | None,
) -> Predictions:
    """`predict`, for a model and images that have been found already."""
    details = None
    if metadata:
        from lesion_core.catalog.join import join_files

        details = join_files(files, several(metadata)).images
        if warning := unchecked_ids(opened, details):
            log.warning("%s", warning)
    store = workspace if len(files) >= _WORTH_LOOKING_UP else None
    predictions = predict_files(opened, files, details, store, progress)
    predictions.failed = failed + predictions.failed
    return with_some_rows(predictions)


def unchecked_ids(model: Model, rows: Any) -> str:
    """What `seen` cannot tell about these rows of a catalog, if anything."""
    if model.ids is not None or not any(rows["links"]):
        return ""
    return (
        "Lesion ids could not be checked, as only the model's workspace knows them: other "
        "photographs of its training lesions pass for new. Give that workspace with -w."
    )


def with_some_rows(predictions: Predictions) -> Predictions:
    if not predictions.files:
        path, reason = predictions.failed[0]
        raise LesionError(f"No image can be used. {path}: {reason}.")
    return predictions


def predict_files(
    model: Model,
    files: Sequence[File],
    details: Any = None,
    workspace: Workspace | None = None,
    progress: Progress | None = None,
) -> Predictions:
    """`details` is a catalog's table, with a row for each file."""
    model.require_whole_networks()
    places, failed, prints, sharpness = [], [], [], []
    scores, unknown = [np.empty((0, len(model.classes)))], [np.empty(0)]
    extraction = model.extraction.of(list(model.extraction.features))
    for chunk in gather(files, extraction, [model.folder.url], workspace):
        places += chunk.places
        failed += chunk.failed
        if chunk.places:
            scores.append(model.scores(chunk.results))
            unknown.append(model.unfamiliarity(chunk.results))
            prints += [facts["fingerprint"] for facts in chunk.results[FACTS]]
            sharpness += [facts.get("detail") or 0 for facts in chunk.results[FACTS]]
        if progress:
            progress(len(places) + len(failed), len(files))
    ties: list[tuple[str, ...]] = [(files[at].content,) for at in places]
    ids, codes = ids_of(files), None
    if details is not None:
        from lesion_core.catalog.identity import lesion_ties

        ids, details = details["image"].tolist(), details.iloc[places]
        ties = [
            (*own, *lesion_ties(links)) for own, links in zip(ties, details["links"], strict=True)
        ]
        codes = patient_codes(details)
    return Predictions(
        model,
        [files[at] for at in places],
        [ids[at] for at in places],
        np.concatenate(scores),
        np.maximum(np.concatenate(unknown), [not any(bits) for bits in prints]),  # a blank frame
        model.has_seen(ties, prints),
        np.array(sharpness) < model.parameters["least_detail"],
        prints,
        codes,
        failed,
    )
