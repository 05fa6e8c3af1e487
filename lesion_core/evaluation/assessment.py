"""Figures on held-out lesions: for every system, and in depth for the chosen one."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion_core.evaluation.metrics import (
    ClusterBootstrap,
    balanced_accuracy,
    balanced_loss,
    curves,
    figure,
    mean_of_classes,
    measure,
)
from lesion_core.learning.calibration import fit_rule
from lesion_core.learning.dataset import Dataset, with_targets
from lesion_core.learning.decision import Answer, adjusted, answer, patient_codes
from lesion_core.learning.inference import Fitted
from lesion_core.learning.systems import Experiment, Scored, train_system
from lesion_core.recipes.schema import System

FEWEST_LESIONS = 5


class Assessed(NamedTuple):
    scores: np.ndarray  # validation rows, then test rows
    rule: Fitted
    figures: dict[str, Any]
    milliseconds: dict[str, float]


def train_and_assess(experiment: Experiment, system: System, threads: int = 1) -> Assessed:
    return assess(experiment, system, train_system(experiment, system, threads))


def with_ensembles(experiment: Experiment, done: dict[str, Assessed]) -> dict[str, Assessed]:
    """All the recipe's systems, in its order. An ensemble averages its members' scores."""
    recipe, done = experiment.recipe, dict(done)
    for system in recipe.systems:
        if system.classifier == "ensemble":
            members = [done[title] for title in recipe.members_of(system)]
            scores = np.mean([m.rule["temperature"] * m.scores for m in members], axis=0)
            spent = {part: ms for member in members for part, ms in member.milliseconds.items()}
            done[system.title] = assess(experiment, system, Scored(scores, [], [], [], spent))
    return {system.title: done[system.title] for system in recipe.systems}


def assess(experiment: Experiment, system: System, scored: Scored) -> Assessed:
    dataset, recipe = experiment.dataset, experiment.recipe
    validation, test = dataset.part("validation"), dataset.part("test")
    seen, unseen = np.split(scored.scores, [len(validation)])
    rule, truth = fit_rule(dataset, recipe, seen), dataset.targets(validation)
    given = answer(rule, unseen)
    draws = ClusterBootstrap(test["group"])
    steps = [scores[len(validation) :] for scores in scored.steps]
    figures: dict[str, Any] = {
        "name": system.title,
        "validation": {
            "balanced_accuracy": balanced_accuracy(truth, adjusted(rule, seen).argmax(1)),
            "balanced_loss": balanced_loss(truth, adjusted(rule, seen)),
        },
        "test": measure(dataset.targets(test), *given[:2], dataset.classes, draws),
        "steps": _by_step(dataset, steps) if len(steps) > 1 else [],
        "features": scored.widths,
        "milliseconds": sum(scored.milliseconds.values()),
        "published": system.published,
        "notes": scored.notes,
    }
    if dataset.paper and recipe.paper.score_steps_apart and len(steps) > 1:
        figures["test"]["balanced_accuracy"] = _steps_apart(dataset, steps, draws)
    return Assessed(scored.scores, rule, figures, scored.milliseconds)


def in_depth(
    rows: pd.DataFrame, classes: list[str], rule: Fitted, scores: np.ndarray
) -> dict[str, Any]:
    """`rows` has label, group, age, sex, site and source. Headline figures use the image alone."""
    truth, draws = pd.Index(classes).get_indexer(rows["label"]), ClusterBootstrap(rows["group"])
    codes, alone = patient_codes(rows), answer(rule, scores)

    def figures(given: Answer) -> dict[str, Any]:
        found = measure(truth, given.decisions, given.probabilities, classes, draws)
        if given.refer is not None and len(rule["referred"]) < len(classes):
            ill = np.isin(truth, rule["referred"])
            found["refer"] = {
                "classes": [classes[at] for at in rule["referred"]],
                "sensitivity": figure(draws.share(given.refer, ill)),
                "specificity": figure(draws.share(~given.refer, ~ill)),
            }
        return found

    informed = any((values >= 0).any() for values in codes.values())
    lesions = rows.groupby("label")["group"].nunique()
    ages = pd.cut(
        rows["age"], [-1, 39.9, 59.9, 200], labels=["under 40", "40 to 59", "60 and over"]
    )
    slices = {name: rows[name] for name in ("source", "sex", "site")}
    slices["age"] = ages.astype(object).fillna("")
    return {
        "test": figures(alone),
        "with_details": figures(answer(rule, scores, codes)) if informed else None,
        "too_small": {
            name: count for name in classes if (count := int(lesions.get(name, 0))) < FEWEST_LESIONS
        },
        "slices": {
            name: _by_slice(rows, values, truth, alone.decisions) for name, values in slices.items()
        },
        "curves": curves(truth, alone.probabilities, classes),
    }


def _by_slice(
    rows: pd.DataFrame, values: pd.Series, truth: np.ndarray, decisions: np.ndarray
) -> dict[str, Any]:
    found = {}
    for value in sorted(values[values != ""].value_counts().index[:30]):
        own = (values == value).to_numpy()
        if rows["group"][own].nunique() < FEWEST_LESIONS:
            continue
        draws = ClusterBootstrap(rows["group"][own])
        recalls = draws.recalls(truth[own], decisions[own], truth.max() + 1)
        found[value] = {
            "images": int(own.sum()),
            "lesions": rows["group"][own].nunique(),
            "classes": len(set(truth[own])),
            "balanced_accuracy": figure(mean_of_classes(recalls)),
            "accuracy": figure(draws.share((truth == decisions)[own], own[own])),
        }
    return found


def _by_step(dataset: Dataset, steps: list[np.ndarray]) -> list[dict[str, Any]]:
    """Each step on the test images that truly belong to it, whatever earlier steps said."""
    test, found = dataset.part("test").reset_index(drop=True), []
    for step, scores in zip(dataset.steps, steps, strict=True):
        if len(rows := with_targets(test, step)):
            truth, own = rows["target"].to_numpy(), np.exp(scores[rows.index])
            names, draws = list(step.branches), ClusterBootstrap(rows["group"])
            figures = measure(truth, own.argmax(1), own, names, draws)
            found.append({"name": step.name, "roc": curves(truth, own, names)["roc"]} | figures)
    return found


def _steps_apart(dataset: Dataset, steps: list[np.ndarray], draws: ClusterBootstrap) -> Any:
    """Each class's recall at its last step alone, which forgives the mistakes of earlier ones."""
    labels, recalls = dataset.part("test")["label"].to_numpy(), []
    for step, scores in zip(dataset.steps, steps, strict=True):
        for at, names in enumerate(step.branches.values()):
            if len(names) == 1:
                recalls.append(draws.share(scores.argmax(1) == at, labels == names[0]))
    return figure(mean_of_classes(np.stack(recalls)))
