"""Gathering what a study's reports show, and concluding a run that trains."""

from contextlib import suppress

import numpy as np
from pydantic import ValidationError

from lesion_core.catalog.identity import ROLES, Grouping, count_groups, gave_way
from lesion_core.evaluation.assessment import Assessed, in_depth, ranked
from lesion_core.evaluation.words import headline, is_synthetic, small_class_notes
from lesion_core.learning.dataset import class_summary, stored_rows
from lesion_core.learning.reducers import embed, mean_and_scale, principal_axes
from lesion_core.pipeline.models import provenance
from lesion_core.pipeline.outcome import Outcome, SystemScore
from lesion_core.pipeline.promotion import promote
from lesion_core.pipeline.study import Study
from lesion_core.report import summary
from lesion_core.report.private import PICTURES, write_private_page
from lesion_core.store.history import History, now
from lesion_core.store.packing import pack, unpack
from lesion_core.store.results import ResultSet
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict_files

_MAP_ROWS, _MISTAKE_ROWS = 1200, 2000


def make_report(
    study: Study, assessed: list[dict[str, Assessed]], seconds: dict[str, dict[str, float]]
) -> summary.Report:
    """`assessed` has the leak-free systems, then any under the paper's protocol."""
    dataset, systems, grouping = study.dataset, ranked(assessed[0]), Grouping.of(study.split)
    chosen, parts = systems[0], {role: dataset.part(role) for role in ROLES}
    evaluation = in_depth(
        parts["test"], dataset.classes, chosen.rule, chosen.scores[-len(parts["test"]) :]
    )
    split = {
        role: summary.SplitCounts(
            images=len(rows),
            lesions=rows["group"].nunique(),
            classes={name: int((rows["label"] == name).sum()) for name in dataset.classes},
        )
        for role, rows in parts.items()
    }
    text = headline(evaluation.test, split["test"].lesions, grouping)
    if study.refit:
        text += (
            " The saved model was then trained again on all labelled lesions: these figures are "
            f"those of its predecessor, {study.evaluated_id()}."
        )
    notes = small_class_notes(evaluation.too_small) + _notes(study)
    notes += [note for system in assessed[0].values() for note in system.result.notes]
    return summary.Report(
        model=study.model_id(),
        created=now(),
        headline=text,
        balanced_accuracy=evaluation.test.balanced_accuracy.value,
        classes=dataset.classes,
        referred_classes=[dataset.classes[index] for index in chosen.rule.referred],
        data=summary.Data(
            **grouping._asdict(),
            groups=count_groups(study.split),
            synthetic=is_synthetic(dataset.classes),
            unlabelled=int((study.images["label"] == "").sum()),
            split=split,
        ),
        notes=list(dict.fromkeys(notes)),
        chosen=summary.Chosen(name=chosen.result.name, **dict(evaluation)),
        systems=[system.result for system in systems],
        paper_protocol=[system.result for other in assessed[1:] for system in other.values()],
        map=_feature_map(study),
        previous=_previous(study),
        seconds=summary.Seconds(**seconds),
        provenance=provenance(study.snapshot, dataset),
    )


def conclude(study: Study, unattended: bool) -> Outcome:
    """Promote the study's model if it deserves it, write its private page, and give the outcome."""
    snapshot, name, current = study.snapshot, study.model_id(), promote(study, unattended)
    workspace, folder = snapshot.workspace, snapshot.workspace.reports / name
    mistakes = workspace.cached("mistakes", study.evaluated_id(), "npz", lambda: _mistakes(study))
    write_private_page(folder, name, study.pictures, study.images, unpack(mistakes))
    report, systems = summary.Report.model_validate_json(folder.read("metrics.json")), []
    leaky = {system.name: system.test.balanced_accuracy for system in report.paper_protocol}
    for system in report.systems:
        score = system.test.balanced_accuracy
        row = SystemScore(
            name=system.name, balanced_accuracy=score.value, interval=[score.low, score.high]
        )
        if system.name in leaky:
            row["paper_protocol_with_leaks"] = leaky[system.name].value
        systems.append(row)
    return {
        "headline": report.headline,
        **class_summary(study.images["label"], snapshot.recipe),
        "grouped_by": report.data.grouped_by,
        "groups": count_groups(study.split),
        "systems": systems,
        "report": folder.url_of("report.html"),
        "metrics": folder.url_of("metrics.json"),
        "model": workspace.models.url_of(name),
        "current_model": current,
        "notes": snapshot.catalog().notes[:1000] + report.notes,
    }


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
            "private.html lists them."
        )
    if moved := gave_way(study.split).sum():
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


def _previous(study: Study) -> summary.Previous | None:
    name = History(workspace := study.snapshot.workspace).current
    if name and name != study.model_id():
        # A damaged report must not keep a new one from being written.
        with suppress(FileNotFoundError, ValidationError):
            old = summary.Report.model_validate_json(workspace.reports.read(f"{name}/metrics.json"))
            return summary.Previous(
                model=name, name=old.chosen.name, test=old.chosen.test, split=old.data.split
            )
    return None


def _mistakes(study: Study) -> bytes:
    """The content of the test images that were called wrongly most confidently, with remarks."""
    workspace, test = study.snapshot.workspace, study.dataset.part("test")[:_MISTAKE_ROWS]
    model = Model(workspace.models.url_of(study.evaluated_id()))
    found = predict_files(model, study.snapshot.files_of(test), None, workspace)
    labels, wrong = dict(zip(test["content"], test["label"], strict=True)), []
    for file, called, chances in zip(found.files, *found.answer[:2], strict=True):
        if model.classes[called] != labels[file.content]:
            remark = f"called {model.classes[called]}, at {chances[called]:.2f}"
            wrong.append((-chances[called], file.content, remark))
    return pack([(content, remark) for _, content, remark in sorted(wrong)[:PICTURES]])
