"""Figures, each with a 95% interval from resampling whole lesions."""

import warnings
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from lesion_core.learning.inference import log_softmax

Figure = dict[str, float | None]  # value, low, high
_DRAWS, _BINS = 400, 15


def balanced_accuracy(truth: np.ndarray, decisions: np.ndarray) -> float:
    return float(np.mean([(decisions[truth == c] == c).mean() for c in np.unique(truth)]))


def balanced_loss(truth: np.ndarray, scores: np.ndarray) -> float:
    """Log loss with every class counting alike: far steadier than recall on a few lesions."""
    losses = -log_softmax(scores)[np.arange(len(truth)), truth]
    return float(np.mean([losses[truth == c].mean() for c in np.unique(truth)]))


def figure(values: np.ndarray) -> Figure:
    """From the value on the real rows, followed by its values on the resampled ones."""
    if np.isnan(values[0]):
        return {"value": None, "low": None, "high": None}
    low, high = np.nanpercentile(values, [2.5, 97.5])
    value = float(values[0])
    return {"value": value, "low": min(value, float(low)), "high": max(value, float(high))}


class ClusterBootstrap:
    """How often each row counts: once in the first column, then in each draw of lesions."""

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
) -> dict[str, Any]:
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
        "auc": np.stack([draws.auc(truth == at, probabilities[:, at]) for at in range(size)]),
    }
    confidence = probabilities.max(1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    gaps = draws.totals(bins, _BINS, confidence - (probabilities.argmax(1) == truth))
    return {
        "balanced_accuracy": figure(mean_of_classes(by_class["sensitivity"])),
        "accuracy": figure(hits.sum(0) / total),
        **{name: figure(mean_of_classes(values)) for name, values in by_class.items()},
        "calibration_error": figure(np.abs(gaps).sum(0) / total),
        "classes": {
            name: {"images": int(actual[at, 0])} | {k: figure(v[at]) for k, v in by_class.items()}
            for at, name in enumerate(classes)
        },
        "confusion": np.bincount(truth * size + decisions, minlength=size**2)
        .reshape(size, size)
        .tolist(),
    }


def curves(truth: np.ndarray, probabilities: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """ROC and precision-recall curves for each class, and the calibration curve."""
    out: dict[str, Any] = {"roc": {}, "precision_recall": {}}
    for at, name in enumerate(classes):
        positive = (truth == at)[np.argsort(-probabilities[:, at], kind="stable")]
        if positive.any() and not positive.all():
            hits, places = positive.cumsum(), np.flatnonzero(positive)
            places = places[np.unique(np.linspace(0, len(places) - 1, 100).round().astype(int))]
            recall = (hits[places] / hits[-1]).round(4).tolist()
            false = ((places + 1 - hits[places]) / (~positive).sum()).round(4).tolist()
            out["roc"][name] = [[0, *false, 1], [0, *recall, 1]]
            out["precision_recall"][name] = [
                recall,
                (hits[places] / (places + 1)).round(4).tolist(),
            ]
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    parts = np.array_split(np.argsort(confidence), max(1, min(10, len(truth) // 20)))
    out["calibration"] = [[float(v[part].mean()) for part in parts] for v in (confidence, right)]
    return out


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)
