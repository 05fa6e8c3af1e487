"""Metrics, each with a 95% confidence interval from a bootstrap over whole groups."""

import warnings
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lesion_core.evaluation.results import ClassMetrics, Curves, Estimate, Metrics

_DRAWS, _BINS = 400, 15


def estimate(values: np.ndarray) -> Estimate:
    """`values` has the statistic on the real rows, followed by its bootstrap draws."""
    if np.isnan(values[0]):
        return Estimate(value=None, low=None, high=None)
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return Estimate(value=values[0], low=min(values[0], low), high=max(values[0], high))


class ClusterBootstrap:
    """Resamples whole groups. `counts` has a column of ones, then each row's count in each draw."""

    def __init__(self, groups: Any) -> None:
        _, codes = np.unique(np.asarray(groups, str), return_inverse=True)
        size, random = codes.max() + 1, np.random.default_rng(0)
        draws = [
            np.bincount(random.integers(size, size=size), minlength=size) for _ in range(_DRAWS)
        ]
        self.counts = np.column_stack([np.ones(size), *draws]).astype(np.float32)[codes]

    def totals(self, bins: np.ndarray, size: int, values: np.ndarray | None = None) -> np.ndarray:
        """(size, draws): the sum of `values`, or the count, over the rows in each bin."""
        values = np.ones(len(bins), np.float32) if values is None else values.astype(np.float32)
        spread = csr_array((values, (bins, np.arange(len(bins)))), shape=(size, len(bins)))
        return (spread @ self.counts).astype(np.float64)

    def share(self, hits: np.ndarray, among: np.ndarray) -> np.ndarray:
        return _ratio((hits & among) @ self.counts, among @ self.counts)

    def recalls(self, truth: np.ndarray, decisions: np.ndarray, size: int) -> np.ndarray:
        """Each draw adds half an image right and half an image wrong, on average (Jeffreys'
        prior). Without them a class with three images, all right, would seem certain."""
        hits, actual = self.totals(truth, size, truth == decisions), self.totals(truth, size)
        right, wrong = np.random.default_rng(1).poisson(0.5, (2, *hits.shape)) * (actual > 0)
        right[:, 0] = wrong[:, 0] = 0
        return _ratio(hits + right, actual + right + wrong)

    def auc(self, positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
        levels, ranks = np.unique(scores, return_inverse=True)
        above = self.totals(ranks, len(levels), positive)
        others = self.totals(ranks, len(levels), ~positive)
        wins = (above * (others.cumsum(0) - others / 2)).sum(0)
        return _ratio(wins, above.sum(0) * others.sum(0))


def mean_of_classes(values: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(values, axis=0)


def measure(
    truth: np.ndarray,
    decisions: np.ndarray,
    probabilities: np.ndarray,
    classes: list[str],
    draws: ClusterBootstrap,
) -> Metrics:
    """Averages are over the classes that have rows, each counting alike."""
    size = len(classes)
    actual, called = draws.totals(truth, size), draws.totals(decisions, size)
    hits, total = draws.totals(truth, size, truth == decisions), actual.sum(0)
    absent = np.where(actual > 0, 0, np.nan)
    by_class = {
        "sensitivity": draws.recalls(truth, decisions, size),
        "specificity": _ratio(total - actual - called + hits, total - actual) + absent,
        "precision": hits / np.maximum(called, 1) + absent,
        "f1": _ratio(2 * hits, actual + called) + absent,
        "auc": np.stack([draws.auc(truth == n, probabilities[:, n]) for n in range(size)]),
    }
    confidence = probabilities.max(1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    gaps = draws.totals(bins, _BINS, confidence - (probabilities.argmax(1) == truth))
    confusion = np.bincount(truth * size + decisions, minlength=size**2).reshape(size, size)
    return Metrics(
        balanced_accuracy=estimate(mean_of_classes(by_class["sensitivity"])),
        accuracy=estimate(hits.sum(0) / total),
        **{name: estimate(mean_of_classes(values)) for name, values in by_class.items()},
        calibration_error=estimate(np.abs(gaps).sum(0) / total),
        classes={
            name: ClassMetrics(
                images=int(actual[index, 0]),
                **{metric: estimate(values[index]) for metric, values in by_class.items()},
            )
            for index, name in enumerate(classes)
        },
        confusion=confusion.tolist(),
        refer=None,
    )


def curves(truth: np.ndarray, probabilities: np.ndarray, classes: list[str]) -> Curves:
    """ROC and precision-recall curves for each class, and the calibration curve."""
    roc, precision_recall = {}, {}
    for index, name in enumerate(classes):
        positive = (truth == index)[np.argsort(-probabilities[:, index], kind="stable")]
        if positive.any() and not positive.all():
            hits, ranks = positive.cumsum(), np.flatnonzero(positive)
            ranks = ranks[np.unique(np.linspace(0, len(ranks) - 1, 100).round().astype(int))]
            recall = (hits[ranks] / hits[-1]).round(4).tolist()
            false = ((ranks + 1 - hits[ranks]) / (~positive).sum()).round(4).tolist()
            roc[name] = [[0, *false, 1], [0, *recall, 1]]
            precision_recall[name] = [recall, (hits[ranks] / (ranks + 1)).round(4).tolist()]
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = np.array_split(np.argsort(confidence), max(1, min(10, len(truth) // 20)))
    calibration = [[float(values[rows].mean()) for rows in bins] for values in (confidence, right)]
    return Curves(roc=roc, precision_recall=precision_recall, calibration=calibration)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)
