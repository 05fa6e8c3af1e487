"""Evening out the classes of training rows: by weights, augmented views or resampling."""

import numpy as np
import pandas as pd

from lesion_core.recipes.schema import Balance, Recipe, Step

_DERIVED_CAP = 60


def factors(train: pd.DataFrame, settings: Balance) -> dict[str, int]:
    """How many views each class's training images count for, the plain one included."""
    if settings.method != "augment":
        return {}
    counts = train["label"].value_counts()
    derived = (counts.max() / counts).round().clip(1, _DERIVED_CAP).astype(int).to_dict()
    wanted = {name: settings.factors.get(name, factor) for name, factor in derived.items()}
    return {name: min(factor, settings.max_factor or factor) for name, factor in wanted.items()}


def with_views(rows: pd.DataFrame, by_class: dict[str, int]) -> pd.DataFrame:
    counts = np.array([by_class.get(label, 1) for label in rows["label"]], int)
    variants = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return rows.iloc[np.repeat(np.arange(len(rows)), counts)].assign(variant=variants)


def resample(rows: pd.DataFrame, step: Step, recipe: Recipe) -> pd.DataFrame:
    """Bring every branch to one size. A small branch keeps all its rows, and repeats some."""
    size = step.resample or len(rows) // rows["target"].nunique()
    size = min(size, recipe.balance.max_rows or size)
    random = np.random.default_rng(recipe.training.seed)
    branches = (np.flatnonzero(rows["target"] == target) for target in np.unique(rows["target"]))
    picks = [np.resize(random.permutation(branch), size) for branch in branches]
    return rows.iloc[np.sort(np.concatenate(picks))]


def epoch_order(rows: pd.DataFrame, even: float, seed: list[int]) -> np.ndarray:
    """As many places in `rows` as there are rows. With `even` at 0 each comes once, and at 1 all
    classes come equally often. No row comes again before the rest of its class has come."""
    random, targets = np.random.default_rng(seed), rows["target"].to_numpy()
    present, counts = np.unique(targets, return_counts=True)
    shares = counts ** (1 - even)
    sizes = np.diff(np.round(shares.cumsum() / shares.sum() * len(rows)).astype(int), prepend=0)
    picks = [
        np.resize(random.permutation(np.flatnonzero(targets == target)), size)
        for target, size in zip(present, sizes, strict=True)
    ]
    return random.permutation(np.concatenate(picks))


def weights(rows: pd.DataFrame) -> np.ndarray:
    """Every class counts alike, and within a class a much-photographed lesion counts no more."""
    plain = rows.groupby(["group", "target"])["content"].transform("nunique").to_numpy()
    targets = rows["target"].to_numpy()
    shares = 1 / plain / np.bincount(targets, 1 / plain)[targets]
    return (shares / shares.mean()).astype(np.float32)
