"""Scoring systems on held-out lesions: every system briefly, and the chosen one in depth."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lesion_core.evaluation import results
from lesion_core.evaluation.metrics import (
    ClusterBootstrap,
    curves,
    estimate,
    mean_of_classes,
    measure,
)
from lesion_core.evaluation.words import FEWEST_LESIONS
from lesion_core.learning.calibration import fit_rule
from lesion_core.learning.dataset import Dataset, with_targets
from lesion_core.learning.decision import Answer, DecisionRule, patient_details
from lesion_core.learning.maths import balanced_accuracy, balanced_loss
from lesion_core.learning.systems import Experiment, Scored, score_system
from lesion_core.recipes.schema import System


class Assessed(NamedTuple):
    scores: np.ndarray  # validation rows, then test rows
    rule: DecisionRule
    result: results.SystemResult
    milliseconds: dict[str, float]


def train_and_assess(experiment: Experiment, system: System, threads: int = 1) -> Assessed:
    return _assess(experiment, system, score_system(experiment, system, threads))


def with_ensembles(experiment: Experiment, fitted: dict[str, Assessed]) -> dict[str, Assessed]:
    """Add the recipe's ensembles, which average their members' scores, in the recipe's order."""
    recipe, every = experiment.recipe, dict(fitted)
    for system in recipe.systems:
        if system.classifier == "ensemble":
            members = [fitted[title] for title in recipe.members_of(system)]
            scores = np.mean([m.rule.inverse_temperature * m.scores for m in members], axis=0)
            spent = {part: ms for member in members for part, ms in member.milliseconds.items()}
            every[system.title] = _assess(experiment, system, Scored(scores, [], [], [], spent))
    return {system.title: every[system.title] for system in recipe.systems}


def ranked(systems: dict[str, Assessed]) -> list[Assessed]:
    """Best first, by balanced log loss on the validation lesions. The first is the chosen one."""
    return sorted(systems.values(), key=lambda system: system.result.validation.balanced_loss)


def _assess(experiment: Experiment, system: System, scored: Scored) -> Assessed:
    dataset, recipe = experiment.dataset, experiment.recipe
    validation, test = dataset.part("validation"), dataset.part("test")
    validation_scores, test_scores = np.split(scored.scores, [len(validation)])
    rule, draws = fit_rule(dataset, recipe, validation_scores), ClusterBootstrap(test["group"])
    truth, adjusted = dataset.targets(validation), rule.adjusted(validation_scores)
    metrics = measure(dataset.targets(test), *rule.answer(test_scores)[:2], dataset.classes, draws)
    steps = [scores[len(validation) :] for scores in scored.steps] if scored.steps[1:] else []
    if steps and dataset.paper and recipe.paper.score_steps_apart:
        metrics = metrics.replace(balanced_accuracy=_last_step_recall(dataset, steps, draws))
    result = results.SystemResult(
        name=system.title,
        validation=results.Validation(
            balanced_accuracy=balanced_accuracy(truth, adjusted.argmax(1)),
            balanced_loss=balanced_loss(truth, adjusted),
        ),
        test=metrics,
        steps=_by_step(dataset, steps) if steps else [],
        features=scored.widths,
        milliseconds=sum(scored.milliseconds.values()),
        published=system.published,
        notes=scored.notes,
    )
    return Assessed(scored.scores, rule, result, scored.milliseconds)


def in_depth(
    rows: pd.DataFrame, classes: list[str], rule: DecisionRule, scores: np.ndarray
) -> results.Evaluation:
    """`rows` has the columns label, group, age, sex, site and source."""
    truth, draws = pd.Index(classes).get_indexer(rows["label"]), ClusterBootstrap(rows["group"])
    details, alone = patient_details(rows), rule.answer(scores)

    def metrics(answer: Answer) -> results.Metrics:
        found = measure(truth, answer.decisions, answer.probabilities, classes, draws)
        if answer.refer is None or len(rule.referred) == len(classes):
            return found
        ill = np.isin(truth, rule.referred)
        referral = results.Referral(
            classes=[classes[index] for index in rule.referred],
            sensitivity=estimate(draws.share(answer.refer, ill)),
            specificity=estimate(draws.share(~answer.refer, ~ill)),
        )
        return found.replace(refer=referral)

    informed = any((levels >= 0).any() for levels in details.values())
    lesions = rows.groupby("label")["group"].nunique().reindex(classes, fill_value=0)
    ages = pd.cut(
        rows["age"], [-1, 39.9, 59.9, 200], labels=["under 40", "40 to 59", "60 and over"]
    )
    slices = {name: rows[name] for name in ("source", "sex", "site")}
    slices["age"] = ages.astype(object).fillna("")
    return results.Evaluation(
        test=metrics(alone),
        with_details=metrics(rule.answer(scores, details)) if informed else None,
        too_small=lesions[lesions < FEWEST_LESIONS].to_dict(),
        slices={name: _by_slice(rows, slices[name], truth, alone.decisions) for name in slices},
        curves=curves(truth, alone.probabilities, classes),
    )


def _by_slice(
    rows: pd.DataFrame, values: pd.Series, truth: np.ndarray, decisions: np.ndarray
) -> dict[str, results.SliceMetrics]:
    found = {}
    for value in sorted(values[values != ""].value_counts().index[:30]):
        inside = (values == value).to_numpy()
        if (lesions := rows["group"][inside].nunique()) < FEWEST_LESIONS:
            continue
        draws = ClusterBootstrap(rows["group"][inside])
        recalls = draws.recalls(truth[inside], decisions[inside], truth.max() + 1)
        found[value] = results.SliceMetrics(
            images=int(inside.sum()),
            lesions=lesions,
            classes=len(set(truth[inside])),
            balanced_accuracy=estimate(mean_of_classes(recalls)),
            accuracy=estimate(draws.share((truth == decisions)[inside], inside[inside])),
        )
    return found


def _by_step(dataset: Dataset, steps: list[np.ndarray]) -> list[results.StepMetrics]:
    """Each step on the test images that truly belong to it, whatever earlier steps said."""
    test, found = dataset.part("test").reset_index(drop=True), []
    for step, scores in zip(dataset.steps, steps, strict=True):
        if len(rows := with_targets(test, step)):
            truth, chances = rows["target"].to_numpy(), np.exp(scores[rows.index])
            names, draws = list(step.branches), ClusterBootstrap(rows["group"])
            metrics = measure(truth, chances.argmax(1), chances, names, draws)
            roc = curves(truth, chances, names).roc
            found.append(results.StepMetrics(name=step.name, roc=roc, **dict(metrics)))
    return found


def _last_step_recall(
    dataset: Dataset, steps: list[np.ndarray], draws: ClusterBootstrap
) -> results.Estimate:
    """The mean recall of each class at its last step, which ignores earlier steps' mistakes."""
    labels, recalls = dataset.part("test")["label"].to_numpy(), []
    for step, scores in zip(dataset.steps, steps, strict=True):
        for branch, names in enumerate(step.branches.values()):
            if len(names) == 1:
                recalls.append(draws.share(scores.argmax(1) == branch, labels == names[0]))
    return estimate(mean_of_classes(np.stack(recalls)))
