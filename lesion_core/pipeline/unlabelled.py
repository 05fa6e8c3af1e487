"""The current model's predictions for the workspace's images that have no label."""

import pandas as pd

from lesion_core.catalog.listing import File
from lesion_core.errors import LesionError
from lesion_core.extraction.plan import ExtractionPlan
from lesion_core.pipeline.outcome import Outcome
from lesion_core.use.model import Model
from lesion_core.use.outputs import UNLABELLED, OutputFile, inputs_of, is_predictions
from lesion_core.use.prediction import predict_files
from lesion_core.use.snapshot import Snapshot


def plan_unlabelled(snapshot: Snapshot, model: Model) -> ExtractionPlan:
    """The current model may need other features than the recipe does now."""
    return ExtractionPlan(snapshot.workspace, model.extraction, _unlabelled(snapshot)[0])


def predict_unlabelled(snapshot: Snapshot, model: Model) -> Outcome:
    workspace = snapshot.workspace
    url, inputs = workspace.url_of(UNLABELLED), inputs_of((), workspace)
    try:
        target = OutputFile(url, is_predictions, inputs, overwrite=False)
    except LesionError as error:
        raise LesionError(f"{url} was edited, so it is left alone. Move it elsewhere.") from error
    predictions = predict_files(model, *_unlabelled(snapshot), workspace)
    target.write(predictions.csv())
    return {"predictions": target.url, "predicted": len(predictions.files)}


def _unlabelled(snapshot: Snapshot) -> tuple[list[File], pd.DataFrame]:
    images, files = snapshot.usable(snapshot.catalog().images), snapshot.collection.listing.files
    rows = images[images["label"] == ""]
    return [files[index] for index in rows.index], rows
