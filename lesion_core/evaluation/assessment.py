"""Scoring systems on held-out lesions: every system briefly, and the chosen one in depth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lesion_core.evaluation import results
from lesion_core.evaluation.intervals import ClusterBootstrap, estimate, mean_of_classes
from lesion_core.evaluation.metrics import curves, measure
from lesion_core.evaluation.slices import Slices, by_slice
from lesion_core.evaluation.words import FEWEST_LESIONS
from lesion_core.learning.calibration import Tuning, fit_rule
from lesion_core.learning.dataset import Dataset, with_targets
from lesion_core.learning.decision import Answer, DecisionRule, patient_details
from lesion_core.learning.maths import balanced_accuracy, balanced_loss
from lesion_core.learning.systems import Experiment, Scored
from lesion_core.recipes.schema import System


class Answers(NamedTuple):
    alone: Answer
    informed: Answer  # with whatever age, sex and site the rows have

    @classmethod
    def of(cls, rule: DecisionRule, scores: np.ndarray, rows: pd.DataFrame) -> "Answers":
        return cls(rule.answer(scores), rule.answer(scores, patient_details(rows)))

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        def join(answers: Sequence[Answer]) -> Answer:
            columns = zip(*answers, strict=True)
            return Answer._make(None if c[0] is None else np.concatenate(c) for c in columns)

        return cls(*map(join, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Assessed:
    """A system with its decision rule. `scored` has the test rows only."""

    experiment: Experiment
    system: System
    scored: Scored
    tuning_scores: np.ndarray
    rule: DecisionRule
    validation: results.Validation

    @cached_property
    def answers(self) -> Answers:
        return Answers.of(self.rule, self.scored.scores, self.experiment.dataset.part("test"))

    @cached_property
    def result(self) -> results.SystemResult:
        dataset, recipe, scored = self.experiment.dataset, self.experiment.recipe, self.scored
        draws = ClusterBootstrap((test := dataset.part("test"))["group"])
        metrics = measure(dataset.targets(test), *self.answers.alone[:2], dataset.classes, draws)
        steps = scored.steps if scored.steps[1:] else []
        if steps and dataset.paper and recipe.paper.score_steps_apart:
            metrics = metrics.replace(balanced_accuracy=_last_step_recall(dataset, steps, draws))
        return results.SystemResult(
            name=self.system.title,
            validation=self.validation,
            test=metrics,
            steps=_by_step(dataset, steps) if steps else [],
            features=scored.widths,
            milliseconds=sum(scored.milliseconds.values()),
            published=self.system.published,
            notes=scored.notes,
        )


def assess(experiment: Experiment, scored: Mapping[str, Sequence[Scored]]) -> dict[str, Assessed]:
    """Calibrate each system, and add the ensembles, which average their members' scores.

    `scored` has, by title, a system's scores in the experiment and then in each inner fold.
    """
    dataset, recipe, every = experiment.dataset, experiment.recipe, dict[str, Assessed]()
    tuning, first = Tuning(dataset, [e.dataset for e in experiment.inner]), len(dataset.tuning)

    def add(system: System, test: Scored, scores: np.ndarray) -> None:
        adjusted = (rule := fit_rule(tuning, recipe, scores)).adjusted(scores)
        known = tuning.known if tuning.known.any() else ~tuning.known
        validation = results.Validation(
            balanced_accuracy=balanced_accuracy(tuning.truth, adjusted.argmax(1)),
            balanced_loss=balanced_loss(tuning.truth[known], adjusted[known]),
        )
        every[system.title] = Assessed(experiment, system, test, scores, rule, validation)

    for system in experiment.systems:
        own, *inner = scored[system.title]
        test = own._replace(scores=own.scores[first:], steps=[s[first:] for s in own.steps])
        add(system, test, np.concatenate([own.scores[:first], *(fold.scores for fold in inner)]))
    for system in recipe.systems:
        if system.classifier == "ensemble":
            members = [every[title] for title in recipe.members_of(system)]
            weights = [member.rule.inverse_temperature / len(members) for member in members]
            spent = {part: ms for m in members for part, ms in m.scored.milliseconds.items()}
            scores = np.tensordot(weights, [member.scored.scores for member in members], 1)
            tuned = np.tensordot(weights, [member.tuning_scores for member in members], 1)
            add(system, Scored(scores, [], [], [], spent), tuned)
    return {system.title: every[system.title] for system in recipe.systems}


def ranked(systems: dict[str, Assessed]) -> list[Assessed]:
    """Best first, by balanced log loss on the tuning rows. The first is the chosen one."""
    return sorted(systems.values(), key=lambda system: system.validation.balanced_loss)


def in_depth(
    rows: pd.DataFrame, classes: list[str], referred: list[int], answers: Answers, slices: Slices
) -> results.Evaluation:
    """`rows` has the columns label, group, lesion, age, sex and site, and the slices' index."""
    truth, draws = pd.Index(classes).get_indexer(rows["label"]), ClusterBootstrap(rows["group"])
    ill = np.isin(truth, referred) & (len(referred) < len(classes))

    def metrics(answer: Answer) -> results.Metrics:
        found = measure(truth, answer.decisions, answer.probabilities, classes, draws)
        if answer.refer is None or len(referred) == len(classes):
            return found
        referral = results.Referral(
            classes=[classes[index] for index in referred],
            sensitivity=estimate(draws.share(answer.refer, ill)),
            specificity=estimate(draws.share(~answer.refer, ~ill)),
        )
        return found.replace(refer=referral)

    lesions = rows.groupby("label")["lesion"].nunique().reindex(classes, fill_value=0)
    return results.Evaluation(
        test=metrics(answers.alone),
        with_details=metrics(answers.informed) if has_details(rows) else None,
        too_small=lesions[lesions < FEWEST_LESIONS].to_dict(),
        slices={
            name: by_slice(rows, values.loc[rows.index], truth, answers.alone, ill)
            for name, values in slices.items()
        },
        curves=curves(truth, answers.alone.probabilities, classes),
    )


def has_details(rows: pd.DataFrame) -> bool:
    return any((levels >= 0).any() for levels in patient_details(rows).values())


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
