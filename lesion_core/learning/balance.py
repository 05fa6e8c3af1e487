"""Evening out the classes of training rows: by weights, augmented views or resampling."""

from collections.abc import Iterable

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
    branches = rows["target"].nunique()
    size = step.resample or len(rows) // branches
    sizes = [min(size, recipe.balance.max_rows or size)] * branches
    return rows.iloc[np.sort(_draw(rows, sizes, np.random.default_rng(recipe.training.seed)))]


def epoch_order(rows: pd.DataFrame, even: float, seed: list[int]) -> np.ndarray:
    """The positions of the rows that one epoch trains on. With `even` at 0 each row comes once,
    and at 1 all classes come equally often."""
    random = np.random.default_rng(seed)
    shares = np.unique(rows["target"], return_counts=True)[1] ** (1 - even)
    sizes = np.diff(np.round(shares.cumsum() / shares.sum() * len(rows)).astype(int), prepend=0)
    return random.permutation(_draw(rows, sizes, random))


def _draw(rows: pd.DataFrame, sizes: Iterable[int], random: np.random.Generator) -> np.ndarray:
    """`sizes` positions for each target. No row repeats until all of its target have been drawn."""
    members = (np.flatnonzero(rows["target"] == target) for target in np.unique(rows["target"]))
    pairs = zip(members, sizes, strict=True)
    return np.concatenate([np.resize(random.permutation(rows), size) for rows, size in pairs])


def weights(rows: pd.DataFrame) -> np.ndarray:
    """Sample weights under which all classes count equally, as do the lesions within a class."""
    plain = rows.groupby(["group", "target"])["content"].transform("nunique").to_numpy()
    targets = rows["target"].to_numpy()
    shares = 1 / plain / np.bincount(targets, 1 / plain)[targets]
    return (shares / shares.mean()).astype(np.float32)
