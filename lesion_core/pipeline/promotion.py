"""Deciding whether a new model becomes the current one."""

from typing import Any

import numpy as np
import pandas as pd

from lesion_core.errors import LesionError, UnusableModel
from lesion_core.evaluation.intervals import ClusterBootstrap, estimate
from lesion_core.evaluation.metrics import balanced_accuracy
from lesion_core.learning.referral import holds_malignancy, passed_over
from lesion_core.pipeline.study import Study, evaluated_id_of
from lesion_core.store.history import History
from lesion_core.store.layout import CARD
from lesion_core.store.results import ResultSet
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict_files


def promote(study: Study, unattended: bool) -> str | None:
    """Enter the study's model in the history, and give the current model's id.

    A person's run always gets its model. An unattended one must show that it is no worse.
    """
    history, name = History(study.snapshot.workspace), study.model_id()
    if history.newest != name or (not unattended and history.events[-1]["action"] == "held back"):
        promoted, reason = True, ""
        if unattended and history.current not in (None, name):
            promoted, reason = _is_no_worse(study, name, str(history.current))
        figure = None if promoted else _scored_again(study, str(history.current))
        history.add(name, "promoted" if promoted else "held back", reason, figure)
    return history.current


def _scored_again(study: Study, name: str) -> dict[str, Any] | None:
    """The figure of a model that stays current, on the present test groups. Its own test lesions
    may since have been joined to training ones, and its first figure is then too high."""
    rows, called = unseen_decisions(study, name, study.rows[study.rows["role"] == "test"])
    if rows.empty:
        return None
    truth = study.dataset.targets(rows)
    return estimate(balanced_accuracy(truth, called, ClusterBootstrap(rows["group"]))).model_dump()


def unseen_decisions(
    study: Study, name: str, rows: pd.DataFrame, stored_only: bool = False
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows that a stored model has not seen and has a class for, and its decisions as places
    among the study's classes. There are none if the model cannot be used."""
    snapshot, workspace = study.snapshot, study.snapshot.workspace
    try:
        model = Model(workspace.models.url_of(evaluated_id_of(name)))
        rows = rows[~model.seen.has_seen_group(rows) & rows["label"].isin(model.classes)]
        for key in model.keys.values() if stored_only else ():
            stored = ResultSet(workspace.results(key)).index()
            rows = rows[np.array([(content, 0) in stored for content in rows["content"]], bool)]
        found = predict_files(model, snapshot.files_of(rows), workspace=workspace)
    except LesionError:
        return rows[:0], np.empty(0, int)
    places = pd.Index(study.dataset.classes).get_indexer(model.classes)[found.answer.decisions]
    called = dict(zip((file.content for file in found.files), places, strict=True))
    rows = rows[rows["content"].isin(list(called))]
    return rows, rows["content"].map(called).to_numpy(int)


def _is_no_worse(study: Study, new: str, current: str) -> tuple[bool, str]:
    """Compare on the validation lesions that are kept for this, and shaped neither model. A refit
    model has trained on them all, so its predecessor stands for it."""
    snapshot, workspace = study.snapshot, study.snapshot.workspace
    if not workspace.models.exists(f"{evaluated_id_of(current)}/{CARD}"):
        return True, f"the current model {current} is gone"
    models = [Model(workspace.models.url_of(evaluated_id_of(name))) for name in (new, current)]
    if danger := _danger(study, *models):
        return False, danger
    rows = study.rows[study.rows["role"] == "validation"].drop_duplicates("content")
    if reserved := study.dataset.reserved:
        rows = rows[rows["group"].isin(list(reserved))]
    trained = [model.seen.has_seen_group(rows, ["train"]) for model in models]
    rows, decisions = rows[~np.any(trained, axis=0)], []
    for model in models:
        try:
            found = predict_files(model, snapshot.files_of(rows), workspace=workspace)
        except UnusableModel:
            if model is models[0]:
                raise
            return True, f"the current model {current} cannot be used any more"
        pairs = zip(found.files, found.answer.decisions, strict=True)
        decisions.append({file.content: model.classes[decision] for file, decision in pairs})
    if (rows := rows[rows["content"].isin(list(decisions[0].keys() & decisions[1].keys()))]).empty:
        return False, "there are no validation lesions that neither model has trained on"
    ours, theirs = (
        (rows["content"].map(called) == rows["label"]).groupby(rows["label"]).mean().mean()
        for called in decisions
    )
    lesions = rows["group"].nunique()
    reason = f"balanced accuracy {ours:.3f} against {theirs:.3f} on {lesions} validation lesions"
    return bool(ours >= theirs), reason + ", which also calibrated it" * (not reserved)


def _danger(study: Study, new: Model, current: Model) -> str | None:
    """Why the new model could miss a cancer that accuracy would not show, if it could."""
    recipe, labels = study.snapshot.recipe, current.card.labels_of
    known = {label for gathered in new.card.labels for label in gathered}
    for name in labels:
        if holds_malignancy(name, labels) and known.isdisjoint(labels[name]):
            return f"it has no class {name}, so could not find one"
    for name in passed_over(new.classes, recipe.classes, recipe.refer):
        if name not in current.classes:
            return f"it would take the new class {name} as benign: see refer.classes"
    return None
