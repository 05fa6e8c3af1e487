"""The snake's initial contour: the hull of the central regions that stand out from the skin."""

from functools import lru_cache

import cv2
import numpy as np

from lesion_core.imaging.contrast import eccentricity

# Compressing contrast stops Otsu's threshold from splitting a lesion's dark core from its rim.
_GAMMA = 0.67
_CORNER_FADE = 0.26
# A small lesion hardly shows in the histogram, and Otsu would split the skin's own variation.
_PEAK_SHARE = 0.42
_NOISE = 0.03
# The threshold is drawn towards a typical one, which steadies it on very dark or faint lesions.
_TYPICAL_CONTRAST = 0.29
_TRUST_IN_OTSU = 0.67
_THRESHOLD_FACTOR = 0.93
_CENTRE_PULL = 8.0
_SMALLEST_SHARE = 0.25
_SPECK = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def evidence(contrast: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Rescale a contrast map so that values above 1 indicate lesion."""
    fade = np.exp(-_CORNER_FADE * eccentricity(*view.shape) ** 2)
    score = cv2.pow(contrast * fade, _GAMMA)
    unit = float(score.max()) / 255 + 1e-9
    levels = cv2.convertScaleAbs(score, alpha=1 / unit)[view > 0]
    otsu = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[0] * unit
    otsu = max(otsu, _PEAK_SHARE * float((score * _centrality(*view.shape)).max()), _NOISE)
    typical = _TYPICAL_CONTRAST**_GAMMA
    return score / (_THRESHOLD_FACTOR * otsu**_TRUST_IN_OTSU * typical ** (1 - _TRUST_IN_OTSU))


def central_regions(level: np.ndarray) -> np.ndarray:
    """A uint8 mask of the regions above 1 that are large, strong and central enough."""
    opened = cv2.morphologyEx((level > 1).view(np.uint8), cv2.MORPH_OPEN, _SPECK)
    count, labels = cv2.connectedComponents(opened, connectivity=4)
    if count <= 2:
        return opened
    mass = np.bincount(labels.ravel(), (_centrality(*level.shape) * level**2).ravel())
    mass[0] = 0
    return (mass >= _SMALLEST_SHARE * mass.max()).view(np.uint8).take(labels)


@lru_cache(maxsize=16)
def _centrality(height: int, width: int) -> np.ndarray:
    return np.exp(-_CENTRE_PULL * eccentricity(height, width))
