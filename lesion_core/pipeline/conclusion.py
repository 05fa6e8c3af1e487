"""The end of a run that trains: promotion, the files that name images, and the outcome."""

import pandas as pd

from lesion_core.errors import MissingResults
from lesion_core.evaluation.predictions import ALONE, csv_files, probability_column
from lesion_core.learning.dataset import class_summary
from lesion_core.pipeline.outcome import Outcome, SystemScore
from lesion_core.pipeline.promotion import promote
from lesion_core.pipeline.study import Study
from lesion_core.report.private import PICTURES, write_private_page
from lesion_core.report.public import METRICS
from lesion_core.report.summary import Compared, Pooled, Report
from lesion_core.store.formats import from_parquet
from lesion_core.store.layout import PREDICTIONS


def conclude(study: Study, unattended: bool) -> Outcome:
    snapshot, name, key = study.snapshot, study.model_id(), study.evaluated_id()
    workspace, folder = snapshot.workspace, snapshot.workspace.reports / name
    if (data := workspace.artifact(PREDICTIONS, key)) is None:
        workspace.remove(f"artifacts/{PREDICTIONS}/{key}")
        raise MissingResults("The stored predictions are damaged. The next run makes them again.")
    predictions, named = from_parquet(data).to_pandas(), workspace / f"{PREDICTIONS}/{key}"
    for file, table in csv_files(predictions, study.rows).items():
        named.write(file, table)
    report = (Compared if study.folds else Report).model_validate_json(folder.read(METRICS))
    counts = {part: dict(own) for part, own in report.data.split.items()}
    outcome: Outcome = {
        "headline": report.headline,
        **class_summary(study.images["label"], snapshot.recipe),
        "grouped_by": report.data.grouped_by,
        "groups": report.data.groups or {},
        "systems": _scores(report),
        "comparisons": [comparison.model_dump() for comparison in report.comparisons],
        "report": folder.url_of("report.html"),
        "metrics": folder.url_of(METRICS),
        "notes": snapshot.catalog().notes[:1000] + report.notes,
    }
    if study.folds:
        folds = [{"name": part} | own for part, own in counts.items()]
        return outcome | {"folds": folds, "predictions": named.url_of(f"{ALONE}.csv")}
    current = promote(study, unattended)
    mistakes = _mistakes(predictions, report.chosen.name)
    write_private_page(folder, name, study.pictures, study.images, mistakes)
    return outcome | {
        "split": counts,
        "test_predictions": named.url_of(f"{ALONE}.csv"),
        "model": workspace.models.url_of(name),
        "current_model": current,
    }


def _scores(report: Report | Compared) -> list[SystemScore]:
    leaky = {system.name: system.test for system in getattr(report, "paper_protocol", ())}
    rows = []
    for system in report.systems:
        score = system.test.balanced_accuracy
        row = SystemScore(
            name=system.name, balanced_accuracy=score.value, interval=[score.low, score.high]
        )
        if system.name in leaky:
            row["paper_protocol_with_leaks"] = leaky[system.name].balanced_accuracy.value
        if isinstance(system, Pooled):
            row["folds"] = system.folds
        rows.append(row)
    return rows


def _mistakes(predictions: pd.DataFrame, system: str) -> list[tuple[str, str]]:
    """The content of the test images that were called wrongly most confidently, with remarks."""
    rows = predictions[(predictions["file"] == ALONE) & (predictions["system"] == system)]
    wrong = [
        (row[probability_column(row["prediction"])], row["content"], row["prediction"])
        for row in rows[rows["prediction"] != rows["label"]].to_dict("records")
    ]
    worst = sorted(wrong, reverse=True)[:PICTURES]
    return [(content, f"called {called}, at {chance:.2f}") for chance, content, called in worst]
