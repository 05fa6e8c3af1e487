"""How unlike the training images an image is: its distance from the nearest class."""

import numpy as np

from lesion_core.learning.inference import Fitted, squared_distances

_AXES = 64
_SPREADS = 6  # beyond the typical validation image, in robust standard deviations


def fit_novelty(values: np.ndarray, targets: np.ndarray, validation: np.ndarray) -> Fitted:
    """A Gaussian to each class: full within the main axes, round outside them."""
    from lesion_core.learning.reducers import principal_axes, standardiser

    novelty = standardiser(values)
    standard = (values - novelty["mean"]) / novelty["scale"]
    axes, _ = principal_axes(standard, max(1, min(_AXES, len(values) // 8)), seed=0)
    inside = standard @ axes
    present, targets = np.unique(targets, return_inverse=True)
    means = np.stack([inside[targets == at].mean(0) for at in range(len(present))])
    within = inside - means[targets]
    variances, turn = np.linalg.eigh(within.T @ within / len(within))
    whiten = turn / np.sqrt(variances + 1e-3 * variances.mean() + 1e-9)
    outside = max(float(((standard**2).sum(1) - (inside**2).sum(1)).mean()), 1e-3)
    novelty |= {"axes": axes, "whiten": whiten, "means": means @ whiten, "outside": outside}
    distances = distance(novelty, validation)
    middle = np.median(distances)
    spread = max(1.4826 * float(np.median(np.abs(distances - middle))), 0.2)
    return novelty | {"limit": middle + _SPREADS * spread, "spread": spread}


def distance(novelty: Fitted, values: np.ndarray) -> np.ndarray:
    """In logarithms, about 0 for a typical image."""
    standard = (values - novelty["mean"]) / novelty["scale"]
    inside = standard @ novelty["axes"]
    nearest = squared_distances(inside @ novelty["whiten"], novelty["means"]).min(1)
    outside = np.maximum((standard**2).sum(1) - (inside**2).sum(1), 0) / novelty["outside"]
    return np.log((nearest / inside.shape[1] + outside) / 2 + 1e-9)


def unfamiliarity(novelty: Fitted, values: np.ndarray) -> np.ndarray:
    """From 0 to 1. An image is flagged from 0.5."""
    beyond = (distance(novelty, values) - novelty["limit"]) / novelty["spread"]
    return (1 + np.tanh(beyond / 2, dtype=np.float64)) / 2
