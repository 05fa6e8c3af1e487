"""Evaluating on outside data, with a report in a folder of the user's."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from lesion_core.catalog.frames import Tables, is_frame, listed
from lesion_core.errors import LesionError
from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.metrics import measure
from lesion_core.evaluation.predictions import ALONE, csv_files, predictions_of
from lesion_core.evaluation.words import is_synthetic
from lesion_core.report import summary
from lesion_core.report.methods import methods
from lesion_core.report.public import METRICS, sealed, write_report
from lesion_core.store.folder import Folder
from lesion_core.store.guard import Claim
from lesion_core.store.history import now
from lesion_core.store.keys import checksum
from lesion_core.store.locations import Location, absolute, is_within
from lesion_core.use import evaluation
from lesion_core.use.model import Model
from lesion_core.use.outputs import inputs_of
from lesion_core.use.prediction import Images, Progress, open_model


def evaluate(
    images: Images,
    labels: Tables = (),
    model: Model | Location | None = None,
    *,
    metadata: Tables = (),
    workspace: Location | None = None,
    against: Model | Location | Sequence[Model | Location] = (),
    map: Mapping[str, str] | None = None,
    slices: Sequence[str] = (),
    output: Location | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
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
    against
        Other models to compare it with, on the images that none of them has seen.
    map
        What other labels mean, as `{label: class}`. An empty class leaves those images out.
    slices
        Columns of the tables to give figures by.
    output
        A folder for the report, its figures and tables, and the predictions.
    overwrite
        Replace files there that Lesionflow did not write.
    progress
        A function that is called with the number of images done, and of all.

    Returns
    -------
    dict
        What `--json` prints: `headline`, `balanced_accuracy`, `test` (each metric with its
        interval), `slices`, `comparisons`, `left_out`, `notes` and more.

    Examples
    --------
    >>> result = lesionflow.evaluate("other-hospital", "their-labels.csv", workspace="study")
    >>> print(result["headline"])
    """
    labels, metadata, folder = listed(labels), listed(metadata), None
    if output is not None:
        tables = [absolute(table) for table in labels + metadata if not is_frame(table)]
        folder = _report_folder(output, open_model(model, workspace)[0], tables, overwrite)
    options: dict[str, Any] = {
        "against": against,
        "map": map,
        "slices": slices,
        "progress": progress,
    }
    found = evaluation.evaluate(
        images, labels, model, metadata=metadata, workspace=workspace, **options
    )
    if folder is None:
        return dict(found)
    files = csv_files(predictions_of(found.rows, found.model.classes, found.answers), found.rows)
    # Notes on the tables, other labels and the files set aside can hold names. They stay out.
    shared = found | {"notes": found.public_notes, "failed": len(found["failed"])}
    others = sum(found["left_out"]["other_classes"].values())
    shared["left_out"] = found["left_out"] | {"other_classes": others}
    write_report(folder, _report(found), shared, files)
    paths = {"report": "report.html", "metrics": METRICS, "predictions": f"{ALONE}.csv"}
    return found | {key: folder.url_of(name) for key, name in paths.items()}


def _report_folder(location: Location, model: Model, tables: list[str], overwrite: bool) -> Folder:
    """Only an earlier report's files may be replaced. It is checked before any work is done."""
    plain = Folder(location)
    if plain.fs.isfile(plain.root) or is_within(plain.url, model.folder.url):
        raise LesionError(f"{plain.url} is a file, or the model's own folder. Name another folder.")
    earlier = {(plain.url_of(name), sum) for name, sum in sealed(plain)}

    def is_ours(url: str) -> bool:
        name = url.removeprefix(f"{plain.url}/")
        return any((url, checksum(data)) in earlier for data in plain.read_many([name]).values())

    folder = Folder(location, Claim(is_ours, inputs_of((), model.workspace, tables), overwrite))
    for name in ("report.html", METRICS, f"{ALONE}.csv"):
        folder.require_replaceable(name)
    return folder


def _report(found: evaluation.Evaluated) -> summary.Compared:
    model, rows, classes = found.model, found.rows, found.model.classes
    truth, draws = pd.Index(classes).get_indexer(rows["label"]), ClusterBootstrap(rows["group"])
    report = summary.Compared(
        title="Evaluation on outside data",
        created=now(),
        **{key: found[key] for key in ("headline", "balanced_accuracy", "comparisons")},
        classes=classes,
        referred_classes=model.referred_classes,
        data=summary.Data(
            **{key: found[key] for key in ("grouped_by", "without_lesion_id", "groups")},
            synthetic=is_synthetic(classes),
            unlabelled=found["left_out"]["unlabelled"],
            split={"evaluation": summary.Counts.of(rows, classes)},
        ),
        notes=found.public_notes,
        chosen=summary.Chosen.model_validate(found | {"name": f"model {model.id}"}),
        systems=[
            summary.Pooled(name=name, test=measure(truth, *own.alone[:2], classes, draws))
            for name, own in found.answers.items()
        ],
        provenance=model.card.provenance,
    )
    design = (
        f"The model {model.id} (the system {model.card.system}) was trained on other data, and "
        f"nothing was fitted on these. {found['left_out']['seen']:,} images were left out as seen."
    )
    return report.replace(methods=methods(report, design))
