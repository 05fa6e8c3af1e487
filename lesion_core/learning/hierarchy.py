"""Fitting a tree of classes step by step. A flat problem is a tree of one step."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import pandas as pd

from lesion_core.learning import balance
from lesion_core.learning.dataset import Dataset, deal, with_targets
from lesion_core.learning.maths import balanced_accuracy
from lesion_core.recipes.schema import Recipe

_FEWEST_ROUTED = 5  # lesions in a branch

Fit = TypeVar("Fit")
Scorer = Callable[[pd.DataFrame], np.ndarray]


# Fits a step, given its index, its training rows and held-out rows. Also gives a way to score rows.
Learner = Callable[[int, pd.DataFrame, pd.DataFrame], tuple[Fit, Scorer]]


def fit_steps(dataset: Dataset, recipe: Recipe, learn: Learner[Fit]) -> tuple[list[Fit], list[str]]:
    """Each step's fit, and notes on where the data fell short."""
    fitted, notes = [], []
    misrouted: set[int] = set()
    for index, step in enumerate(dataset.steps):
        every = with_targets(dataset.part("train"), step)
        rows = every[~every.index.isin(misrouted)]
        lesions = rows.groupby("target")["group"].nunique().reindex(every["target"].unique())
        if len(rows) < len(every) and not (lesions >= _FEWEST_ROUTED).all():
            rows = every
            notes.append(
                f"Step {step.name!r} had too few correctly routed images, so it trained on all "
                "images of its classes."
            )
        fits = [(*learn(index, *fold), fold[1]) for fold in folds(dataset, recipe, index, rows)]
        fit, score, _ = max(fits, key=lambda fold: _accuracy(*fold[1:])) if fits[1:] else fits[0]
        fitted.append(fit)
        if index + 1 < len(dataset.steps):
            misrouted |= set(every.index[score(every).argmax(1) != every["target"]])
    return fitted, notes


def _accuracy(score: Scorer, held: pd.DataFrame) -> float:
    return balanced_accuracy(held["target"].to_numpy(), score(held).argmax(1))


def folds(
    dataset: Dataset, recipe: Recipe, index: int, rows: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """For each fold of a step, its balanced training rows and its held-out rows. Balancing comes
    after the division, so that no copy of a held-out row is trained on."""
    step = dataset.steps[index]
    views = balance.factors(dataset.part("train"), recipe.balance)

    def balanced(fit: pd.DataFrame) -> pd.DataFrame:
        if recipe.balance.method == "resample":
            return balance.resample(fit, step, recipe)
        return balance.with_views(fit, views)

    count = min(recipe.training.folds, rows.groupby("target")["group"].nunique().min())
    if count < 2:
        held = with_targets(dataset.tuning, step)
        yield balanced(rows), held if len(held) else rows
        return
    fold_of = deal(rows, "target", count, recipe.training.seed)
    for fold in range(count):
        yield balanced(rows[fold_of != fold]), rows[fold_of == fold]
