"""Whether one system beats another on the same rows by more than noise."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.results import Comparison


def compare(
    truth: np.ndarray,
    decisions: Mapping[str, np.ndarray],
    draws: ClusterBootstrap,
    pairs: Sequence[tuple[str, str]] = (),
) -> list[Comparison]:
    """The difference in balanced accuracy of `pairs`: by default of all, in their order.

    The intervals hold all together, 95 times in 100: their width is set by the largest
    standardised error among the pairs in each draw (Westfall and Young's max-T).
    """
    if not (pairs := pairs or list(itertools.combinations(decisions, 2))):
        return []
    _, classes = np.unique(truth, return_inverse=True)
    actual = draws.totals(classes, size := classes.max() + 1)
    lesions = np.bincount(np.unique(np.c_[classes, draws.codes], axis=0)[:, 0])[:, None]
    unbiased, scores = np.sqrt((lesions + 1) / np.maximum(lesions - 1, 1)), {}
    for name, called in decisions.items():
        recalls = draws.totals(classes, size, called == truth) / actual
        scores[name] = np.append(
            recalls[:, 0].mean(), ((recalls - recalls[:, :1]) * unbiased).mean(0)[1:]
        )
    differences = np.array([scores[first] - scores[second] for first, second in pairs])
    # In the smallest class, half an imaginary lesion that only one of the two gets right.
    doubt = np.subtract(*draws.imaginary())[0, 1:] / 2 / (lesions.min() + 1) / size
    values, errors = differences[:, 0], differences[:, 1:] + doubt
    spreads = errors.std(1)
    largest = (np.abs(errors) / spreads[:, None]).max(0)
    margins = np.percentile(largest, 95) * spreads
    return [
        Comparison(
            first=first,
            second=second,
            difference=value,
            interval=[max(-1, value - margin), min(1, value + margin)],
            p=(1 + (largest >= abs(value) / spread).sum()) / (1 + len(largest)),
            within_noise=bool(abs(value) <= margin),
        )
        for (first, second), value, margin, spread in zip(
            pairs, values, margins, spreads, strict=True
        )
    ]
