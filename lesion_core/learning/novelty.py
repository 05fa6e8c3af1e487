"""Novelty detection: how much of an image's features the training data's main axes leave out."""

import numpy as np

from lesion_core.learning.fitted import Reducer
from lesion_core.store.record import Record

_AXES = 128
_LIMIT = 1.8  # from the median validation image, in steps from there to the 95th percentile


class Novelty(Record):
    mean: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    limit: float = 0
    step: float = 1

    def score(self, values: np.ndarray) -> np.ndarray:
        """From 0 to 1. An image is flagged as unfamiliar from 0.5."""
        beyond = (self.log_residual(values) - self.limit) / self.step
        return (1 + np.tanh(beyond, dtype=np.float64)) / 2

    def log_residual(self, values: np.ndarray) -> np.ndarray:
        standard = Reducer(mean=self.mean, scale=self.scale).transform(values)
        outside = (standard**2).sum(1) - ((standard @ self.axes) ** 2).sum(1)
        return np.log(np.maximum(outside, 1e-9))


def fit_novelty(train: np.ndarray, validation: np.ndarray) -> Novelty:
    from lesion_core.learning.reducers import mean_and_scale, principal_axes

    mean, scale = mean_and_scale(train)
    axes, _ = principal_axes((train - mean) / scale, max(1, min(_AXES, len(train) // 8)), seed=0)
    novelty = Novelty(mean=mean, scale=scale, axes=axes)
    middle, high = np.percentile(novelty.log_residual(validation), [50, 95])
    step = max(high - middle, 0.3)  # a few validation images can agree by chance
    return novelty.replace(limit=float(middle + _LIMIT * step), step=float(step))
