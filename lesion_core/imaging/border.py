"""The snake's edge map: the border between the initial contour's inside and the nearby skin.

The initial contour compares colour with distant skin, by one rule for all pictures. Here Fisher's
discriminant finds the mix of colours that separates this lesion from its own surroundings.
"""

import cv2
import numpy as np

_GAP = 1.0
_BAND = 3.5
_NOISE_FLOOR = 0.05
# Lesions vary a good deal inside, which says little about where they end.
_INNER_VARIANCE_WEIGHT = 0.25
# The border lies this far from the skin's mean towards the lesion's, and further on noisy skin.
_BORDER_LEVEL = 0.2
_BORDER_DEVIATIONS = 0.17
_SOFTNESS = 0.7
_START_BONUS = 0.45
_BASE_STRENGTH = 0.5
_VISIBLE_STRENGTH = 1.5


def membership(features: np.ndarray, inside: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Each pixel's soft membership of the lesion, in 0..1.

    `features` is float32 (height, width, F). `inside` and `view` are uint8 masks of the initial
    contour and of the field of view.
    """
    distance = cv2.distanceTransform(1 - inside, cv2.DIST_L2, 3)
    around = (distance > _GAP) & (distance < _GAP + _BAND) & (view > 0)
    pixels = features.reshape(inside.size, -1)
    lesion, skin = (pixels.compress(mask.ravel(), axis=0) for mask in (inside, around))
    if len(lesion) < 4 or len(skin) < 16:
        return inside.astype(np.float32)
    (lesion_mean, lesion_spread), (skin_mean, skin_spread) = _moments(lesion), _moments(skin)
    spread = skin_spread + _INNER_VARIANCE_WEIGHT * lesion_spread
    step = lesion_mean - skin_mean
    axis = np.linalg.solve(spread + _NOISE_FLOOR**2 * np.eye(len(step)), step)
    axis /= axis @ step + 1e-9
    border = _BORDER_LEVEL + _BORDER_DEVIATIONS * np.sqrt(abs(axis @ skin_spread @ axis))
    level = ((pixels - skin_mean) @ (axis / border).astype(np.float32)).reshape(inside.shape)
    level += np.float32(_START_BONUS) * inside
    return (0.5 + 0.5 * np.tanh((level - 1) / _SOFTNESS)) * view


def edge_map(membership: np.ndarray, enhanced: np.ndarray | None = None) -> np.ndarray:
    """The gradient magnitude of `membership`, boosted where the `enhanced` image has an edge."""
    edges = 2 * _slope(membership)
    if enhanced is None:
        return edges
    visible = _slope(cv2.cvtColor(enhanced, cv2.COLOR_RGB2GRAY))
    return edges * (_BASE_STRENGTH + _VISIBLE_STRENGTH / (visible.max() + 1e-6) * visible)


def _moments(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = np.full(len(pixels), 1 / len(pixels), np.float32) @ pixels
    centred = pixels - mean
    return mean, centred.T @ centred / len(pixels)


def _slope(image: np.ndarray) -> np.ndarray:
    across, down = (
        cv2.Sobel(image, cv2.CV_32F, dx, dy, scale=1 / 8, borderType=cv2.BORDER_REPLICATE)
        for dx, dy in ((1, 0), (0, 1))
    )
    # cv2.magnitude's rounding depends on memory alignment, so it would differ between runs.
    return np.sqrt(across * across + down * down)
