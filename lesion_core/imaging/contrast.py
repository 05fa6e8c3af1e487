"""How far each pixel stands out from the picture's own healthy skin."""

from functools import lru_cache

import cv2
import numpy as np

# In optical density a change of lighting is an offset, whatever the skin's colour. The added
# constant keeps noise in near-black pixels from counting as contrast.
_DENSITY = np.log((255 + 6.5) / (np.arange(256) + 6.5)).astype(np.float32)
# From red, green and blue density to darkness, redness and yellowness.
_OPPONENTS = np.array([[0.25, 0.63, 0.12], [-2.1, 2.1, 0], [0, -2.35, 2.35]], np.float32)
# Being paler, greener or bluer than skin counts for less, since glare, bubbles and ink are too.
_OPPOSITE_WEIGHTS = np.array([0.2, 0.33, 0.8], np.float32)
_OUTER_SHARE = 0.4
_OUTLIER_SCALE = 0.15
_RIDGE = np.diag([1e-6, 0.013, 0.013, 0.025])


def skin_difference(image: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Float32 darkness, redness and yellowness, relative to the skin near the rim of `view`."""
    colour = cv2.transform(cv2.LUT(image, _DENSITY), _OPPONENTS)
    return colour - _skin(colour, view)


def contrast(difference: np.ndarray, view: np.ndarray) -> np.ndarray:
    """The magnitude of a `skin_difference` at each pixel; 0 outside `view`."""
    more, less = np.maximum(difference, 0), np.minimum(difference, 0)
    squared = (more * more) @ np.ones(3, np.float32) + (less * less) @ _OPPOSITE_WEIGHTS**2
    return cv2.GaussianBlur(np.sqrt(squared) * view, (3, 3), 0.55)


@lru_cache(maxsize=16)
def eccentricity(height: int, width: int) -> np.ndarray:
    """Squared distance from the centre: 1 at the middle of each side, and 2 in the corners."""
    terms = _lighting_terms(height, width)
    return terms[..., 1] ** 2 + terms[..., 2] ** 2


@lru_cache(maxsize=16)
def _lighting_terms(height: int, width: int) -> np.ndarray:
    """The basis of the lighting model: a constant, two slopes and a vignette."""
    rows, columns = np.meshgrid(
        *((np.arange(n) + 0.5) * 2 / n - 1 for n in (height, width)), indexing="ij"
    )
    vignette = rows**2 * height / width + columns**2 * width / height - 1
    return np.stack([np.ones_like(rows), rows, columns, vignette], axis=-1).astype(np.float32)


def _skin(colour: np.ndarray, view: np.ndarray) -> np.ndarray:
    """The colour that skin would have at every pixel, from a robust fit to the outer pixels."""
    terms = _lighting_terms(*view.shape)
    sparse = np.s_[2::4, 2::4]
    distance = np.where(view[sparse], eccentricity(*view.shape)[sparse], -1)
    count = max(1, int(_OUTER_SHARE * np.count_nonzero(view[sparse])))
    outer = distance >= np.partition(distance, -count, axis=None)[-count]
    design, seen = terms[sparse][outer], colour[sparse][outer]
    residual = seen - np.sort(seen, axis=0)[len(seen) // 2]
    for _ in range(3):
        weight = 1 / (1 + (residual**2).sum(axis=1) / _OUTLIER_SCALE**2) ** 2
        weighted = design.T * (weight / weight.sum())
        fit = np.linalg.solve(weighted @ design + _RIDGE, weighted @ seen).astype(np.float32)
        residual = seen - design @ fit
    return (terms.reshape(-1, 4) @ fit).reshape(colour.shape)
