"""Predictions of the current model for the workspace's images that have no label."""

from typing import Any

from lesion_core.extraction.passes import ExtractionPlan
from lesion_core.job import Job
from lesion_core.store.history import History
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict_files

FILE = "predictions/unlabelled.csv"


def _unlabelled(job: Job) -> tuple[Model | None, Any]:
    current, images = History(job.workspace).current, job.catalog.images
    rows = images[(images["label"] == "") & ~images["content"].isin(list(job.set_aside))]
    return Model(job.workspace.models.url_of(current)) if current else None, rows


def current_model_pass(job: Job) -> ExtractionPlan:
    """The current model may need other features than the recipe does now."""
    model, rows = _unlabelled(job)
    files = [job.listing.files[at] for at in rows.index] if model else []
    return ExtractionPlan(
        job.workspace, model.extraction if model else job.specs.extraction(), files
    )


def write_predictions(job: Job) -> dict[str, Any]:
    model, rows = _unlabelled(job)
    if model is None:
        return {}
    files = [job.listing.files[at] for at in rows.index]
    predictions = predict_files(model, files, rows, job.workspace)
    job.workspace.write(FILE, predictions.csv())
    return {"predictions": job.workspace.url_of(FILE), "predicted": len(predictions.files)}
