"""The folds of a cross-validation. Each is a dataset of its own, in which all is fitted anew."""

import numpy as np
import pandas as pd

from lesion_core.errors import LesionError
from lesion_core.learning.dataset import Dataset, deal, held_back, inner_count
from lesion_core.learning.referral import referred_classes
from lesion_core.recipes.schema import Recipe

MOST_FOLDS = 50
_AMPLE_GROUPS, _AMPLE_REFERRED = 400, 60  # to calibrate on, without the cost of inner folds


def stratified(dataset: Dataset, count: int, recipe: Recipe) -> dict[str, Dataset]:
    rows, most = dataset.rows, min(MOST_FOLDS, dataset.rows["group"].nunique())
    if not 2 <= count <= most:
        raise LesionError(f"--folds {count}: give from 2 to {most} folds.")
    # A group with several labels counts under its rarest.
    rarest_first = rows.iloc[
        np.argsort(rows.groupby("label")["label"].transform("size"), kind="stable")
    ]
    numbers = deal(rarest_first, "label", count, recipe.split.seed).reindex(rows.index)
    return {str(n + 1): _fold(dataset, numbers == n, str(n + 1), recipe) for n in range(count)}


def by_value(dataset: Dataset, values: pd.Series, recipe: Recipe) -> dict[str, Dataset]:
    """A fold for each value. Rows that have none only train."""
    names = sorted(set(values) - {""})
    if not 2 <= len(names) <= MOST_FOLDS:
        raise LesionError(
            f"--by {values.name}: the labelled images have {len(names):,} values in that column, "
            f"and there can be from 2 to {MOST_FOLDS} folds."
        )
    return {name: _fold(dataset, values == name, name, recipe) for name in names}


def _fold(dataset: Dataset, test: pd.Series, name: str, recipe: Recipe) -> Dataset:
    """A group that lies partly in the test rows is left out of the rest."""
    rows = dataset.rows
    rest = rows[~rows["group"].isin(rows["group"][test])]
    tuning = held_back(rest, "label", recipe.split.seed)
    trained = set(rest["label"])
    if not tuning.any() or len(trained) < (len(dataset.classes) if dataset.steps[1:] else 2):
        raise LesionError(
            f"Without the fold {name!r} there are too few lesions to train and calibrate on: "
            f"{rest.groupby('label')['group'].nunique().to_dict()}."
        )
    ill = rest["label"].isin(referred_classes(dataset.classes, recipe.classes, recipe.refer))
    groups, referred = (rest["group"][mask].nunique() for mask in (tuning, tuning & ill))
    ample = groups >= _AMPLE_GROUPS and (referred >= _AMPLE_REFERRED or not ill.any())
    inner = 0 if ample else inner_count(rest, dataset.classes, recipe)
    rest = rest.assign(role=np.where(tuning & (not inner), "validation", "train"))
    rows = pd.concat([rest, rows[test].assign(role="test")]).sort_index()
    return Dataset(rows, dataset.classes, dataset.steps, inner=inner, fold=True)
