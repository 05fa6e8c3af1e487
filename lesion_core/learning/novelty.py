"""How unlike the training images an image is: how much of it their main axes leave unexplained."""

import numpy as np

from lesion_core.learning.inference import Fitted, reduce

_AXES = 128
_LIMIT = 1.8  # from the median validation image, in steps from there to the 95th percentile


def fit_novelty(train: np.ndarray, validation: np.ndarray) -> Fitted:
    from lesion_core.learning.reducers import principal_axes, standardiser

    novelty = standardiser(train)
    axes, _ = principal_axes(reduce(novelty, train), max(1, min(_AXES, len(train) // 8)), seed=0)
    novelty["axes"] = axes
    middle, high = np.percentile(_residual(novelty, validation), [50, 95])
    step = max(high - middle, 0.3)  # a few validation images can agree by chance
    return novelty | {"limit": middle + _LIMIT * step, "step": step}


def unfamiliarity(novelty: Fitted, values: np.ndarray) -> np.ndarray:
    """From 0 to 1. An image is flagged from 0.5."""
    beyond = (_residual(novelty, values) - novelty["limit"]) / novelty["step"]
    return (1 + np.tanh(beyond, dtype=np.float64)) / 2


def _residual(novelty: Fitted, values: np.ndarray) -> np.ndarray:
    standard = reduce(novelty, values)
    outside = (standard**2).sum(1) - ((standard @ novelty["axes"]) ** 2).sum(1)
    return np.log(np.maximum(outside, 1e-9))
