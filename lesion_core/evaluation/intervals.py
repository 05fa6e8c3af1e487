"""95% intervals, from a Bayesian bootstrap over whole groups.

Each draw weighs every group at random. Weights alone would call ten lesions, all right, certain.
So each draw also adds one imaginary lesion, which is right or wrong by the toss of a coin. For a
plain proportion that gives the mid-p interval.

A statistic is an array: its value on the real rows, followed by its draws.
"""

import warnings
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, logit

from lesion_core.evaluation.results import NOTHING, Estimate

DRAWS = 2000
_AUC_MARGIN = 1.08  # a few badly ranked rows make most of an AUC's spread, so it is poorly known
_MOST_GROUPS = 4096


def estimate(values: np.ndarray) -> Estimate:
    if np.isnan(values[0]):
        return NOTHING
    low, high = np.nanpercentile(values[1:], [2.5, 97.5]).clip(0, 1)
    return Estimate(value=values[0], low=min(values[0], low), high=max(values[0], high))


class ClusterBootstrap:
    """Draws for these rows. Two statistics of one bootstrap are paired, draw by draw."""

    def __init__(self, groups: Any) -> None:
        _, codes = np.unique(np.asarray(groups, str), return_inverse=True)
        # Beyond so many, groups are dealt into bundles. That saves memory and changes no interval.
        self.codes = np.random.default_rng(0).permutation(codes.max() + 1)[codes] % _MOST_GROUPS
        shape = self.codes.max() + 1, DRAWS + 1
        self.weights = np.random.default_rng(1).standard_exponential(shape, np.float32)
        self.weights[:, 0] = 1

    def totals(self, bins: np.ndarray, size: int, values: np.ndarray | None = None) -> np.ndarray:
        """(size, draws): the sum of `values`, or the count, over the rows in each bin."""
        values = np.ones(len(bins)) if values is None else values.astype(float)
        spread = csr_array((values, (bins, self.codes)), shape=(size, len(self.weights)))
        totals = (spread.astype(np.float32) @ self.weights).astype(np.float64)
        totals[:, 0] = np.bincount(bins, values, size)
        return totals

    def imaginary(self, size: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """For each of `size` bins, the weight of its imaginary lesion if right, and if wrong."""
        random = np.random.default_rng(2)
        weight = random.standard_exponential((size, DRAWS + 1))
        weight[:, 0] = 0
        right = weight * random.integers(2, size=weight.shape)
        return right, weight - right

    def share(self, hits: np.ndarray, among: np.ndarray) -> np.ndarray:
        return self.recalls((~among).astype(int), hits, 2)[0]

    def recalls(self, bins: np.ndarray, hits: np.ndarray, size: int) -> np.ndarray:
        """The share of hits in each bin."""
        return self.rates(self.totals(bins, size, hits), self.totals(bins, size))

    def rates(self, hits: np.ndarray, totals: np.ndarray) -> np.ndarray:
        # A total's variance over its value is the usual number of its rows in a group.
        images = totals[:, 1:].var(1, keepdims=True) / np.maximum(totals[:, :1], 1)
        right, wrong = (images * weights for weights in self.imaginary(len(hits)))
        return ratio(hits + right, totals + right + wrong) + np.where(totals[:, :1] > 0, 0, np.nan)

    def auc(self, positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """By DeLong's placements: the share of the other side that each row is ranked rightly
        against. The draws are on the logit scale, as the errors of a high AUC are skewed."""
        if positive.all() or not positive.any():
            return np.full(DRAWS + 1, np.nan)
        placements = np.empty(len(scores))
        for side, sign in ((positive, 1), (~positive, -1)):
            others, own = np.sort(sign * scores[~side]), sign * scores[side]
            ends = (np.searchsorted(others, own, end) for end in ("left", "right"))
            placements[side] = sum(ends) / 2 / len(others)
        sides = positive.astype(int)
        counts = self.totals(sides, 2)
        means = self.totals(sides, 2, placements) / counts
        auc, fewer = means[0, 0], counts[:, 0].min()
        inner = np.clip(auc, 1e-6, 1 - 1e-6)
        errors = (means - auc).sum(0) * ((fewer + 1) / max(fewer - 1, 1)) ** 0.5
        errors *= _AUC_MARGIN * (-1) ** np.arange(DRAWS + 1)  # the scale supplies the skew
        draws = expit(logit(inner) + errors / (inner * (1 - inner)))
        # Where no pair is ranked wrongly, the imaginary lesion is all the doubt that there is.
        doubt = self.imaginary()[1][0] * 0.15 / (fewer + 1) * np.exp(-(1 - auc) * fewer)
        return np.append(auc, (draws - doubt)[1:])


def mean_of_classes(values: np.ndarray) -> np.ndarray:
    """Over the classes that have rows. Each imaginary lesion pulls its class towards a half, and
    in a mean those pulls would add up while the noise averages out. So they shrink as it does."""
    values = values[~np.isnan(values[:, 0])]
    if not len(values):
        return np.full(values.shape[1], np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        mean = np.nanmean(values, axis=0)
    mean[1:] -= (1 - len(values) ** -0.5) * (np.nanmean(mean[1:]) - mean[0])
    return mean


def calibration_error(gaps: np.ndarray) -> Estimate:
    """`gaps` has each bin's summed confidence less its hits, as a share of all rows.

    Noise only ever adds to a sum of absolute gaps, so its draws would all be too high. The interval
    is instead the true errors that could have given the observed one, noise included.
    """
    observed, noise = gaps[:, 0], gaps[:, 1:500] - gaps[:, :1]
    value, spread = float(np.abs(observed).sum()), noise.std(1)
    shape = np.sign(observed) * np.sqrt(np.maximum(observed**2 - spread**2, (spread / 2) ** 2))
    truths = np.linspace(0, value + 4 * np.linalg.norm(spread), 60)
    shape = shape / max(np.abs(shape).sum(), 1e-12)
    seen = np.abs(truths[:, None, None] * shape[:, None] + noise).sum(1)
    # The interval also reaches up to the observed error, so the lower end takes more of the 5%.
    least, most = np.maximum.accumulate(np.percentile(seen, [2.5, 95.5], axis=1), axis=1)
    low, high = (float(np.interp(value, ends, truths)) for ends in (most, least))
    return Estimate(value=value, low=min(value, low), high=min(1, max(value, high)))


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 0)
