"""Running a saved model on any images, through the code that made its training features."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.catalog.frames import Tables, is_frame, listed
from lesion_core.catalog.listing import Failure, File, existing, ids_of, list_files
from lesion_core.encoders.spec import FACTS, SKETCHES
from lesion_core.errors import LesionError
from lesion_core.extraction.gather import gather
from lesion_core.learning.decision import Answer, Details, patient_details
from lesion_core.recipes.diagnoses import ISIC_2018_CLASSES, ISIC_CLASSES
from lesion_core.store.folder import Folder
from lesion_core.store.guard import Inputs
from lesion_core.store.layout import CARD, MARKER
from lesion_core.store.locations import Location, absolute, several
from lesion_core.store.workspace import Workspace
from lesion_core.use.model import Model
from lesion_core.use.outputs import FLAGS, OutputFile, inputs_of, is_predictions

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)
Images = Sequence[Location] | Location
Progress = Callable[[int, int], None]  # gets the number of images done, and of all
_DOUBT = 0.8
_WORTH_LOOKING_UP = 8  # fewer images are computed sooner than a large store is indexed


@dataclass(frozen=True)
class Predictions:
    """A model's answers, with a row for each image that could be read.

    Attributes
    ----------
    ids : list of str
        The images' ids.
    failed : list
        The `path` and `reason` of each file that could not be used.
    model : Model
        The model that gave the answers.
    """

    model: Model
    files: list[File]
    ids: list[str]
    scores: np.ndarray
    novelty: np.ndarray
    seen: np.ndarray
    poor_quality: np.ndarray
    details: Details | None
    failed: list[Failure]
    workspace: Workspace | None = None
    inputs: Inputs = field(default_factory=Inputs)

    def __repr__(self) -> str:
        return f"<Predictions of model {self.model.id} for {len(self.ids):,} images>"

    @property
    def answer(self) -> Answer:
        """The decisions and probabilities as arrays, before any flag changes them."""
        return self.model.rule.answer(self.scores, self.details)

    @property
    def unfamiliar(self) -> np.ndarray:
        """Whether each image is unlike the training images."""
        return self.novelty >= 0.5

    def columns(self) -> dict[str, Any]:
        """The table that `lesion predict` writes, as a dictionary of columns."""
        answer, classes = self.answer, self.model.classes
        # Calibration does not hold for an unfamiliar image, so little of its confidence is shown.
        doubt = _DOUBT * self.unfamiliar[:, None]
        shown = (1 - doubt) * answer.probabilities + doubt / len(classes)
        columns = {"image": self.ids, "prediction": [classes[n] for n in answer.decisions]}
        flags = {
            "unfamiliar": self.unfamiliar,
            "seen": self.seen,
            "poor_quality": self.poor_quality,
        }
        if answer.refer is not None:
            flags = {"refer": answer.refer | self.unfamiliar | self.poor_quality} | flags
        names = [f"p_{name}" if name in columns | flags else name for name in classes]
        return columns | dict(zip(names, shown.T, strict=True)) | flags

    def summary(self) -> dict[str, Any]:
        """The counts that `lesion predict --json` prints."""
        columns = self.columns()
        return {
            "images": len(self.ids),
            "model": self.model.id,
            "referred_classes": self.model.referred_classes,
            "referred": int(sum(columns.get("refer", ()))),
            **{flag: int(columns[flag].sum()) for flag in FLAGS[1:]},
            "notes": self.model.notes,
            "failed": [failure._asdict() for failure in self.failed],
        }

    def pandas(self) -> "pd.DataFrame":
        """The table of predictions as a DataFrame."""
        import pandas as pd

        return pd.DataFrame(self.columns())

    def csv(self, isic: bool = False) -> bytes:
        """The table of predictions as CSV; with `isic`, in the format of the ISIC challenge."""
        return csv_bytes(self._isic_columns() if isic else self.columns())

    def _isic_columns(self) -> dict[str, Any]:
        """The challenge's scorer takes the arg-max, and counts a tie as wrong."""
        answer, labels = self.answer, self.model.card.labels_of
        codes = [gathered[0] if len(gathered) == 1 else "" for gathered in labels.values()]
        order = ISIC_2018_CLASSES if "AKIEC" in codes else ISIC_CLASSES
        if foreign := [name for name, code in zip(labels, codes, strict=True) if code not in order]:
            raise LesionError(f"--format isic has no column for the class {foreign[0]}.")
        rows = np.arange(len(self.ids))
        values = answer.balanced * (1 - 1e-6)
        values[rows, answer.decisions] += 1e-6
        columns = {"image": self.ids} | {code: np.zeros(len(rows)) for code in order}
        columns |= dict(zip(codes, values.T, strict=True))
        # ISIC 2018 has no UNK. In 2019 it is scaled so that it is never the arg-max.
        return columns if "AKIEC" in codes else columns | {"UNK": self.novelty / (len(codes) + 1)}


def predict(
    images: Images,
    model: Model | Location | None = None,
    metadata: Tables = (),
    *,
    workspace: Location | None = None,
    output: Location | None = None,
    format: Literal["table", "isic"] = "table",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Predictions:
    """Classify images with a saved model, as `lesion predict` does.

    Parameters
    ----------
    images
        Folders, zips, files or `s3://` URLs: one, or a list.
    model
        A `Model`, a model's folder, or a workspace for its current model.
    metadata
        CSV files or DataFrames with age, sex, site or lesion ids.
    workspace
        In place of `model`: a workspace, for its current model.
    output
        A CSV file to write the table to.
    format
        `"isic"` writes that file in the ISIC challenge's format.
    overwrite
        Replace an `output` that Lesionflow did not write.
    progress
        A function that is called with the number of images done, and of all.

    Returns
    -------
    Predictions
        Its `pandas()` has the prediction, the probabilities and the flags of each image.

    Examples
    --------
    >>> table = lesionflow.predict("new-images", workspace="study").pandas()
    >>> table[table["refer"]]
    """
    if format not in ("table", "isic"):
        raise LesionError(f"There is no format {format!r}. Allowed: table, isic")
    model, store = open_model(model, workspace)
    files, failed = find_images(images)
    inputs, target, rows = Inputs(), None, None
    tables = listed(metadata)
    if output is not None:
        others = [absolute(table) for table in tables if not is_frame(table)]
        others += [failure.path for failure in failed]
        others += map(model.folder.url_of, [CARD, model.card.parameters, *model.card.weights_files])
        inputs = inputs_of(files, model.workspace, others, output=absolute(output))
        target = OutputFile(output, is_predictions, inputs, overwrite)
    if tables:
        from lesion_core.catalog.join import join_files

        rows = join_files(files, (), tables).images
        if warning := unchecked_ids(model, rows):
            log.warning("%s", warning)
    found = predict_files(
        model, files, rows, store if len(files) >= _WORTH_LOOKING_UP else None, progress
    )
    found = with_some_rows(
        replace(found, failed=failed + found.failed, workspace=store, inputs=inputs)
    )
    if target:
        target.write(found.csv(format == "isic"))
    return found


def open_model(
    model: Model | Location | None, workspace: Location | None
) -> tuple[Model, Workspace | None]:
    """The model, and its workspace if that is what was named."""
    if (given := workspace if model is None else model) is None or None not in (model, workspace):
        raise LesionError("Give either a workspace (-w) or a model (--model).")
    if isinstance(given, Model):
        return given, None
    return (opened := Model(given)), opened.workspace if Folder(given).exists(MARKER) else None


def find_images(images: Images) -> tuple[list[File], list[Failure]]:
    listing = list_files(urls := existing(several(images)))
    if not listing.files and not listing.failed:
        raise LesionError(f"There are no images in {', '.join(urls)}.")
    return listing.files, listing.failed


def unchecked_ids(model: Model, rows: "pd.DataFrame") -> str:
    """A warning if these rows of a catalog have ids that the model cannot check."""
    if model.lesion_ids is not None or not any(rows["links"]):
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
    rows: "pd.DataFrame | None" = None,
    workspace: Workspace | None = None,
    progress: Progress | None = None,
    keep: Mapping[str, dict[str, Any]] | None = None,
) -> Predictions:
    """`rows` are the files' rows of a catalog. Features in `workspace` are not computed again.

    The results under the keys of `keep` are put there, by content.
    """
    model.require_whole_networks()
    done, failed, facts = [], [], []
    scores, novelty = [np.empty((0, len(model.classes)))], [np.empty(0)]
    extraction = model.extraction.of(list(model.extraction.features))
    for chunk in gather(files, extraction, [model.folder.url], workspace, SKETCHES in (keep or ())):
        done += chunk.indices
        for key, kept in (keep or {}).items():
            kept.update(
                zip((files[n].content for n in chunk.indices), chunk.results[key], strict=True)
            )
        failed += chunk.failed
        facts += chunk.results[FACTS]
        if chunk.indices:
            scores.append(model.scores(chunk.results))
            novelty.append(model.novelty(chunk.results))
        if progress:
            progress(len(done) + len(failed), len(files))
    ids = ids_of(files) if rows is None else rows["image"].tolist()
    files, rows = [files[index] for index in done], None if rows is None else rows.iloc[done]
    prints, contents = [row["fingerprint"] for row in facts], [file.content for file in files]
    return Predictions(
        model=model,
        files=files,
        ids=[ids[index] for index in done],
        scores=np.concatenate(scores),
        novelty=np.maximum(np.concatenate(novelty), [not any(bits) for bits in prints]),  # if blank
        seen=model.seen.has_seen(contents, None if rows is None else rows["links"], prints),
        poor_quality=np.array([row.get("detail") or 0 for row in facts])
        < model.parameters.least_detail,
        details=None if rows is None else patient_details(rows),
        failed=failed,
    )
