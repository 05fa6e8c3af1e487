"""Gathering what the report of a run or of a cross-validation shows."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import ValidationError

from lesion_core.catalog.identity import ROLES, Grouping, count_groups, gave_way
from lesion_core.evaluation.assessment import Answers, Assessed, in_depth, ranked
from lesion_core.evaluation.comparisons import compare
from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.metrics import measure
from lesion_core.evaluation.predictions import PAPER, predictions_of
from lesion_core.evaluation.words import headline, is_synthetic, small_class_notes
from lesion_core.learning.dataset import stored_rows
from lesion_core.learning.maths import balanced_accuracy
from lesion_core.learning.reducers import embed, mean_and_scale, principal_axes
from lesion_core.learning.referral import too_few_to_refer
from lesion_core.pipeline.models import provenance
from lesion_core.pipeline.promotion import unseen_decisions
from lesion_core.pipeline.study import Study
from lesion_core.report import summary
from lesion_core.report.methods import best_of_folds, methods
from lesion_core.report.public import METRICS, write_report
from lesion_core.store.formats import to_parquet
from lesion_core.store.history import History, now
from lesion_core.store.layout import PREDICTIONS
from lesion_core.store.results import ResultSet

_MAP_ROWS = 1200


def report_run(
    study: Study, assessed: list[dict[str, Assessed]], seconds: dict[str, dict[str, float]]
) -> None:
    """`assessed` has the leak-free systems, then any under the paper's protocol."""
    dataset, systems, rows = study.dataset, ranked(assessed[0]), study.rows
    parts = {role: rows[rows["role"] == role] for role in ROLES}
    answers, chosen = {system.system.title: system.answers for system in systems}, systems[0]
    found = _findings(study, parts, parts["test"], answers, [chosen], chosen.system.title)
    if study.refit:
        found["headline"] += (
            " The saved model was then trained again on all labelled lesions: these figures are "
            f"those of its predecessor, {study.evaluated_id()}."
        )
    notes = found["notes"] + [note for system in systems for note in system.scored.notes]
    found["notes"] = list(dict.fromkeys(notes))
    report = summary.Report(
        **found,
        model=study.model_id(),
        systems=[system.result for system in systems],
        paper_protocol=[system.result for other in assessed[1:] for system in other.values()],
        map=_feature_map(study),
        previous=_previous(study, parts["test"], chosen.answers.alone.decisions),
        seconds=summary.Seconds(**seconds),
    )
    tables = [predictions_of(parts["test"], dataset.classes, answers)]
    if study.paper:
        leaky = {title: system.answers for title, system in assessed[1].items()}
        tables.append(predictions_of(study.paper.part("test"), dataset.classes, leaky, PAPER))
    tuned = (
        f"out-of-fold predictions from {dataset.inner} folds of the training groups"
        if dataset.inner
        else f"{dataset.tuning['group'].nunique():,} of the validation groups"
    )
    design = (
        "Groups were split into training, validation and test, stratified by class. The system "
        f"({chosen.system.title}), its calibration and referral threshold were chosen on {tuned}."
    )
    _save(study, report, design, pd.concat(tables))


def report_folds(study: Study, assessed: list[dict[str, Assessed]]) -> None:
    """Each image is scored by the fold that held it out, and the folds are pooled."""
    assert study.folding
    by, classes = study.folding.by, study.dataset.classes
    parts = {name: study.rows.loc[fold.part("test").index] for name, fold in study.folds.items()}
    rows = pd.concat([part.assign(fold=name) for name, part in parts.items()])
    losses = {t: sum(fold[t].validation.balanced_loss for fold in assessed) for t in assessed[0]}
    titles, chosen = sorted(losses, key=losses.__getitem__), [ranked(fold)[0] for fold in assessed]
    answers = {
        title: Answers.joined([fold[title].answers for fold in assessed]) for title in titles
    }
    picks = dict(zip(parts, (system.system.title for system in chosen), strict=True))
    name = titles[0] if len(titles) == 1 else "the system that each fold chose"
    how = f", with each value of {by} left out in turn" if by else f", over {len(parts)} folds"
    found = _findings(study, parts, rows, answers, chosen, name, how)
    if titles[1:]:
        found["notes"].append(f"The folds chose: {', '.join(picks.values())}.")
    if unknown := [
        f"{label} ({name})"
        for name, fold in study.folds.items()
        for label in sorted(set(parts[name]["label"]) - set(fold.part("train")["label"]))
    ]:
        found["notes"].append(
            f"These classes lie in one fold only, so count as missed: {', '.join(unknown)}."
        )
    if left := len(study.rows) - len(rows):
        found["notes"].append(f"{left:,} images have no {by}, so they only trained.")
    if study.snapshot.specs.trains_edges:
        found["notes"].append("All folds share one edge network. It has seen masks, but no labels.")
    truth, draws, systems = study.dataset.targets(rows), ClusterBootstrap(rows["group"]), []
    for title, own in answers.items():
        masks = (rows["fold"].to_numpy() == name for name in parts)
        folds = [balanced_accuracy(truth[mask], own.alone.decisions[mask]) for mask in masks]
        metrics = measure(truth, *own.alone[:2], classes, draws)
        systems.append(summary.Pooled(name=title, test=metrics, folds=folds))
    table = predictions_of(rows, classes, answers)
    tuned = {
        f"{fold.inner} inner folds" if fold.inner else "an eighth of their groups"
        for fold in study.folds.values()
    }
    design = (
        f"Each value of {by} was held out in turn."
        if by
        else f"Groups were dealt into {len(parts)} stratified folds, each held out in turn."
    ) + (
        " Everything was fitted on the other folds. The system, its calibration and its referral "
        f"threshold were chosen on {' or '.join(sorted(tuned))}. Held-out predictions were pooled."
    )
    report = summary.Compared(**found, title="Cross-validation", systems=systems)
    _save(study, report, design, table.assign(chosen=table["fold"].map(picks) == table["system"]))


def _findings(
    study: Study,
    parts: dict[str, pd.DataFrame],
    rows: pd.DataFrame,
    answers: dict[str, Answers],
    chosen: list[Assessed],
    name: str,
    how: str = "",
) -> dict[str, Any]:
    """The fields that both reports have. `chosen` has the system that answers for each fold."""
    dataset, grouping, referred = study.dataset, Grouping.of(study.split), chosen[0].rule.referred
    together = Answers.joined([system.answers for system in chosen])
    evaluation = in_depth(rows, dataset.classes, referred, together, study.slices)
    notes = small_class_notes(evaluation.too_small) + _notes(study)
    if lacking := sum(system.rule.lacks_threshold for system in chosen):
        where = f"In {lacking} of the folds: " * bool(study.folds)
        notes.append(where + too_few_to_refer(study.snapshot.recipe.refer.sensitivity))
    decisions = {title: own.alone.decisions for title, own in answers.items()}
    return {
        "created": now(),
        "headline": headline(evaluation.test, rows, grouping, how),
        "balanced_accuracy": evaluation.test.balanced_accuracy.value,
        "classes": dataset.classes,
        "referred_classes": [dataset.classes[index] for index in referred],
        "data": summary.Data(
            **grouping._asdict(),
            groups=count_groups(study.split),
            synthetic=is_synthetic(dataset.classes),
            unlabelled=int((study.images["label"] == "").sum()),
            split={key: summary.Counts.of(part, dataset.classes) for key, part in parts.items()},
        ),
        "notes": list(filter(None, [*notes, best_of_folds(study.snapshot.recipe)])),
        "chosen": summary.Chosen(name=name, **dict(evaluation)),
        "comparisons": compare(dataset.targets(rows), decisions, ClusterBootstrap(rows["group"])),
        "provenance": provenance(study.snapshot, dataset),
    }


def _save(
    study: Study, report: summary.Report | summary.Compared, design: str, predictions: pd.DataFrame
) -> None:
    """The predictions are kept by content, since files can be renamed or forgotten."""
    workspace, table = (
        study.snapshot.workspace,
        pa.Table.from_pandas(predictions, preserve_index=False),
    )
    workspace.store_artifact(PREDICTIONS, study.evaluated_id(), "parquet", to_parquet(table))
    write_report(
        workspace.reports / study.model_id(), report.replace(methods=methods(report, design))
    )


def _notes(study: Study) -> list[str]:
    notes, others = [], study.images.drop(study.split.index)["label"]
    if left_out := others[others != ""].value_counts().to_dict():
        notes.append(f"Left out, as the recipe has no such class: {left_out}.")
    rows = study.dataset.rows
    label = dict(zip(rows["content"], rows["label"], strict=True))
    pairs = (join[:2] for join in study.pictures.joins if join.kind == "copy")
    torn = {a for a, b in pairs if a in label and b in label and label[a] != label[b]}
    if torn := torn | set(rows["content"][rows["content"].duplicated()]):
        notes.append(
            f"{len(torn)} pictures stand under two names with different labels; both count. "
            "A run's private.html lists them."
        )
    if not study.folds and (moved := gave_way(study.split).sum()):
        notes.append(
            f"{moved:,} images that your split holds out show the same picture or lesion as images "
            "on an earlier side, and were moved there. private.html shows them."
        )
    notes += [f"{new} stands in for {old}." for old, new in study.snapshot.recipe.swapped.items()]
    return notes + [note for network in study.trained_networks() for note in network.notes]


def _feature_map(study: Study) -> summary.FeatureMap:
    """A t-SNE map of some of the images, with rare classes kept whole."""
    rows = study.dataset.rows
    rows = rows.iloc[np.argsort(rows.groupby("label").cumcount(), kind="stable")[:_MAP_ROWS]]
    name, key = next(iter(study.snapshot.specs.columns().items()))
    values = ResultSet(study.snapshot.workspace.results(key)).values(stored_rows(rows))
    mean, scale = mean_and_scale(values)
    values = (values - mean) / scale
    points = embed(values @ principal_axes(values, 50, seed=0)[0]).astype(float).round(2)
    return summary.FeatureMap(features=name, points=points.tolist(), labels=rows["label"].tolist())


def _previous(study: Study, test: pd.DataFrame, decisions: np.ndarray) -> summary.Previous | None:
    name = History(workspace := study.snapshot.workspace).current
    if name and name != study.model_id():
        # A damaged report must not keep a new one from being written.
        with suppress(FileNotFoundError, ValidationError):
            old = summary.Report.model_validate_json(workspace.reports.read(f"{name}/{METRICS}"))
            rows, theirs = unseen_decisions(study, name, test, stored_only=True)
            comparison = None
            if len(rows):
                both = {"this model": decisions[test.index.get_indexer(rows.index)], name: theirs}
                draws = ClusterBootstrap(rows["group"])
                (comparison,) = compare(study.dataset.targets(rows), both, draws)
            return summary.Previous(
                model=name,
                name=old.chosen.name,
                test=old.chosen.test,
                split=old.data.split,
                comparison=comparison,
            )
    return None
