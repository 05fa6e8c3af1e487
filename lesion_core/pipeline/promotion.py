"""Deciding whether a new model becomes the current one."""

from typing import Any

import numpy as np

from lesion_core.errors import UnusableModel
from lesion_core.evaluation.assessment import in_depth
from lesion_core.learning.referral import holds_malignancy, passed_over
from lesion_core.pipeline.study import Study, evaluated_id_of
from lesion_core.store.history import History
from lesion_core.store.layout import CARD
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
    snapshot, workspace = study.snapshot, study.snapshot.workspace
    model = Model(workspace.models.url_of(evaluated_id_of(name)))
    rows = study.split[(study.split["role"] == "test") & study.split["label"].isin(model.classes)]
    rows = rows[~model.seen.has_seen_group(rows)].drop_duplicates(["content", "label"])
    try:
        found = predict_files(model, snapshot.files_of(rows), workspace=workspace)
    except UnusableModel:
        return None
    place = {file.content: index for index, file in enumerate(found.files)}
    if (rows := rows[rows["content"].isin(list(place))]).empty:
        return None
    scored = in_depth(rows, model.classes, model.rule, found.scores[rows["content"].map(place)])
    return scored.test.balanced_accuracy.model_dump()


def _is_no_worse(study: Study, new: str, current: str) -> tuple[bool, str]:
    """Compare on validation lesions that neither model has trained on. A refit model has trained on
    them all, so its predecessor stands for it."""
    snapshot, workspace = study.snapshot, study.snapshot.workspace
    if not workspace.models.exists(f"{evaluated_id_of(current)}/{CARD}"):
        return True, f"the current model {current} is gone"
    models = [Model(workspace.models.url_of(evaluated_id_of(name))) for name in (new, current)]
    if danger := _danger(study, *models):
        return False, danger
    rows = study.split[study.split["role"] == "validation"].drop_duplicates("content")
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
    return bool(ours >= theirs), reason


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
