"""Fitting a tree of classes step by step. A flat problem is a tree of one step."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import pandas as pd

from lesion_core.evaluation.metrics import balanced_accuracy
from lesion_core.learning import balance
from lesion_core.learning.dataset import Dataset, with_targets
from lesion_core.recipes.schema import Recipe

_FEWEST_ROUTED = 5  # lesions in a branch

Scorer = Callable[[pd.DataFrame], np.ndarray]


class Learner(Protocol):
    def __call__(self, at: int, rows: pd.DataFrame, held: pd.DataFrame) -> tuple[Any, Scorer]:
        """Fit step `at` on `rows`, watching `held`; give its parameters and a way to score."""


def fit_steps(dataset: Dataset, recipe: Recipe, learn: Learner) -> tuple[list[Any], list[str]]:
    """Each step's parameters, and notes on where the data fell short."""
    fitted, notes = [], []
    misrouted: set[int] = set()
    for at, step in enumerate(dataset.steps):
        own = with_targets(dataset.part("train"), step)
        rows = own[~own.index.isin(misrouted)]
        lesions = rows.groupby("target")["group"].nunique().reindex(own["target"].unique())
        if len(rows) < len(own) and not (lesions >= _FEWEST_ROUTED).all():
            rows = own
            notes.append(
                f"Step {step.name!r} had too few correctly routed images, so it trained on all "
                "images of its classes."
            )
        candidates = [(learn(at, *fold), fold[1]) for fold in folds(dataset, recipe, at, rows)]
        (parameters, score), _ = (
            candidates[0]
            if len(candidates) == 1
            else max(
                candidates,
                key=lambda c: balanced_accuracy(c[1]["target"].to_numpy(), c[0][1](c[1]).argmax(1)),
            )
        )
        fitted.append(parameters)
        if at + 1 < len(dataset.steps):
            misrouted |= set(own.index[score(own).argmax(1) != own["target"]])
    return fitted, notes


def folds(
    dataset: Dataset, recipe: Recipe, at: int, rows: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Rows to fit on, balanced, and rows to watch. Balancing comes after the division, so that
    no copy of a held row is fitted on."""
    step = dataset.steps[at]
    views = balance.factors(dataset.part("train"), recipe.balance)

    def balanced(fit: pd.DataFrame) -> pd.DataFrame:
        if recipe.balance.method == "resample":
            return balance.resample(fit, step, recipe)
        return balance.with_views(fit, views)

    count = min(recipe.training.folds, rows.groupby("target")["group"].nunique().min())
    if count < 2:
        held = with_targets(dataset.part("validation"), step)
        yield balanced(rows), held if len(held) else rows
        return
    groups = rows.drop_duplicates("group").sample(frac=1, random_state=recipe.training.seed)
    dealt = groups.sort_values("target", kind="stable")["group"]
    fold_of = rows["group"].map(dict(zip(dealt, np.arange(len(dealt)) % count, strict=True)))
    for fold in range(count):
        yield balanced(rows[fold_of != fold]), rows[fold_of == fold]
