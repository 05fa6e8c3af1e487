"""Whether a new model becomes the current one."""

import json
from typing import Any

import numpy as np

from lesion_core.catalog.identity import lesion_ties
from lesion_core.errors import UnusableModel
from lesion_core.learning.referral import holds_malignancy
from lesion_core.pipeline.study import Study
from lesion_core.report.private import write_private_page
from lesion_core.store.history import History
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict_files


def conclude(study: Study) -> dict[str, Any]:
    """A person's run always gets its model. An unattended one must show that it is no worse."""
    workspace, name = study.workspace, study.model_id()
    history = History(workspace)
    by_hand = study.job.request.goal != "schedule"
    if history.newest != name or (by_hand and history.events[-1]["action"] == "held back"):
        promoted, reason = True, ""
        if not by_hand and history.current not in (None, name):
            promoted, reason = _is_no_worse(study, name, str(history.current))
        history.add(name, "promoted" if promoted else "held back", reason)
    reports = workspace.reports / name
    write_private_page(study, reports)
    metrics = json.loads(reports.read("metrics.json"))
    compared = {system["name"]: system["test"] for system in metrics["paper_protocol"]}
    systems = []
    for system in metrics["systems"]:
        figure, leaky = system["test"]["balanced_accuracy"], compared.get(system["name"])
        systems.append(
            {"name": system["name"], "balanced_accuracy": figure["value"]}
            | {"interval": [figure["low"], figure["high"]]}
            | ({"paper_protocol_with_leaks": leaky["balanced_accuracy"]["value"]} if leaky else {})
        )
    return {
        "headline": metrics["headline"],
        **study.job.classes(),
        "grouped_by": metrics["data"]["grouped_by"],
        "systems": systems,
        "report": reports.url_of("report.html"),
        "metrics": reports.url_of("metrics.json"),
        "model": workspace.models.url_of(name),
        "current_model": history.current,
        "notes": study.job.catalog.notes[:1000] + metrics["notes"],
    }


def _is_no_worse(study: Study, new: str, current: str) -> tuple[bool, str]:
    """On validation lesions that neither has trained on. A refit model has trained on them all, so
    its predecessor stands for it."""
    workspace = study.workspace
    names = [name.removesuffix("-refit") for name in (new, current)]
    if not workspace.models.exists(f"{names[1]}/model.json"):
        return True, f"the current model {current} is gone"
    models = [Model(workspace.models.url_of(name)) for name in names]
    labels = dict(zip(models[1].classes, models[1].card["labels"], strict=True))
    known = {label for own in models[0].card["labels"] for label in own}
    if lost := [
        c for c, own in labels.items() if holds_malignancy(c, own) and known.isdisjoint(own)
    ]:
        return False, f"it has no class {lost[0]}, so could not find one"
    rows = study.split[study.split["role"] == "validation"].drop_duplicates("content")
    ties = [
        (c, *lesion_ties(links)) for c, links in zip(rows["content"], rows["links"], strict=True)
    ]
    prints = [study.fingerprints[content] for content in rows["content"]]
    trained = np.any([model.has_seen(ties, prints, ["train"]) for model in models], axis=0)
    rows = rows[~rows["group"].isin(rows["group"][trained])]
    files, decisions = study.files_of(rows), []
    for model in models:
        try:
            predictions = predict_files(model, files, workspace=workspace)
        except UnusableModel:
            if model is models[0]:
                raise
            return True, f"the current model {current} cannot be used any more"
        called = [model.classes[at] for at in predictions.answer.decisions]
        decisions.append(
            dict(zip((file.content for file in predictions.files), called, strict=True))
        )
    rows = rows[rows["content"].isin(list(decisions[0].keys() & decisions[1].keys()))]
    if rows.empty:
        return False, "there are no validation lesions that neither model has trained on"
    ours, theirs = (
        (rows["content"].map(own) == rows["label"]).groupby(rows["label"]).mean().mean()
        for own in decisions
    )
    lesions = rows["group"].nunique()
    reason = f"balanced accuracy {ours:.3f} against {theirs:.3f} on {lesions} validation lesions"
    return bool(ours >= theirs), reason
