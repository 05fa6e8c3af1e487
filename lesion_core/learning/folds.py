"""The folds of a cross-validation. Each is a dataset of its own, in which all is fitted anew."""

import numpy as np
import pandas as pd

from lesion_core.errors import LesionError
from lesion_core.learning.dataset import Dataset, deal, held_back

MOST_FOLDS = 50


def stratified(dataset: Dataset, count: int, seed: int) -> dict[str, Dataset]:
    rows, most = dataset.rows, min(MOST_FOLDS, dataset.rows["group"].nunique())
    if not 2 <= count <= most:
        raise LesionError(f"--folds {count}: give from 2 to {most} folds.")
    # A group with several labels counts under its rarest.
    rarest_first = rows.iloc[
        np.argsort(rows.groupby("label")["label"].transform("size"), kind="stable")
    ]
    numbers = deal(rarest_first, "label", count, seed).reindex(rows.index)
    return {str(n + 1): _fold(dataset, numbers == n, str(n + 1), seed) for n in range(count)}


def by_value(dataset: Dataset, values: pd.Series, seed: int) -> dict[str, Dataset]:
    """A fold for each value. Rows that have none only train."""
    names = sorted(set(values) - {""})
    if not 2 <= len(names) <= MOST_FOLDS:
        raise LesionError(
            f"--by {values.name}: the labelled images have {len(names):,} values in that column, "
            f"and there can be from 2 to {MOST_FOLDS} folds."
        )
    return {name: _fold(dataset, values == name, name, seed) for name in names}


def _fold(dataset: Dataset, test: pd.Series, name: str, seed: int) -> Dataset:
    """A group that lies partly in the test rows is left out of the rest."""
    rows = dataset.rows
    rest = rows[~rows["group"].isin(rows["group"][test])]
    tuning = held_back(rest, "label", seed)
    trained = set(rest["label"])
    if not tuning.any() or len(trained) < (len(dataset.classes) if dataset.steps[1:] else 2):
        raise LesionError(
            f"Without the fold {name!r} there are too few lesions to train and calibrate on: "
            f"{rest.groupby('label')['group'].nunique().to_dict()}."
        )
    rest = rest.assign(role=np.where(tuning, "validation", "train"))
    rows = pd.concat([rest, rows[test].assign(role="test")]).sort_index()
    return Dataset(rows, dataset.classes, dataset.steps, fold=True)
