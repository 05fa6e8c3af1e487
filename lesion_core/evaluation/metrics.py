"""The metrics of a set of predictions, each with its interval, and their curves."""

import numpy as np

from lesion_core.evaluation.intervals import (
    ClusterBootstrap,
    calibration_error,
    estimate,
    mean_of_classes,
)
from lesion_core.evaluation.results import ClassMetrics, Curve, Curves, Metrics

_BINS, _POINTS = 15, 1000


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
    precision = draws.rates(hits, called)
    jaccard = draws.rates(hits, actual + called - hits)
    never_called = np.isnan(precision[:, :1])  # which counts as 0, as in scikit-learn
    by_class = {
        "sensitivity": draws.rates(hits, actual),
        "specificity": draws.rates(total - actual - called + hits, total - actual),
        "precision": np.where(never_called, draws.imaginary(size)[0] > 0, precision),
        "f1": 2 * jaccard / (1 + jaccard),
        "auc": np.stack([draws.auc(truth == n, probabilities[:, n]) for n in range(size)]),
    }
    absent = np.where(actual[:, :1] > 0, 0, np.nan)
    by_class = {name: values + absent for name, values in by_class.items()}
    confidence = probabilities.max(1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    gaps = draws.totals(bins, _BINS, confidence - (probabilities.argmax(1) == truth))
    confusion = np.bincount(truth * size + decisions, minlength=size**2).reshape(size, size)
    return Metrics(
        balanced_accuracy=estimate(mean_of_classes(by_class["sensitivity"])),
        accuracy=estimate(draws.rates(hits.sum(0)[None], total[None])[0]),
        **{name: estimate(mean_of_classes(values)) for name, values in by_class.items()},
        calibration_error=calibration_error(gaps / total),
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


def balanced_accuracy(
    truth: np.ndarray, decisions: np.ndarray, draws: ClusterBootstrap
) -> np.ndarray:
    return mean_of_classes(draws.recalls(truth, truth == decisions, truth.max() + 1))


def curves(truth: np.ndarray, probabilities: np.ndarray, classes: list[str]) -> Curves:
    """ROC and precision-recall curves for each class, and the calibration curve."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    roc, precision_recall = {}, {}
    for name, scores, positive in zip(
        classes, probabilities.T, truth == np.c_[: len(classes)], strict=True
    ):
        if positive.any() and not positive.all():
            roc[name] = _thinned(*roc_curve(positive, scores)[:2])
            precision, recall, _ = precision_recall_curve(positive, scores, drop_intermediate=True)
            precision_recall[name] = _thinned(recall[-2::-1], precision[-2::-1])
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = np.array_split(np.argsort(confidence), max(1, min(10, len(truth) // 20)))
    calibration = [[float(values[rows].mean()) for rows in bins] for values in (confidence, right)]
    return Curves(roc=roc, precision_recall=precision_recall, calibration=calibration)


def _thinned(across: np.ndarray, up: np.ndarray) -> Curve:
    kept = np.unique(np.linspace(0, len(across) - 1, _POINTS).round().astype(int))
    return [values[kept].round(5).tolist() for values in (across, up)]
