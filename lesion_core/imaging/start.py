"""Where the snake starts: the hull of the central regions that stand out from the skin."""

import cv2
import numpy as np

from lesion_core.imaging.contrast import eccentricity

# Compressing contrast stops Otsu's threshold from splitting a lesion's dark core from its rim.
_GAMMA = 0.675
_CORNER_FADE = 0.23
_TYPICAL_CONTRAST = 0.25
_TRUST_IN_OTSU = 0.67
_THRESHOLD_FACTOR = 0.845
_CENTRE_PULL = 8.0
_SMALLEST_SHARE = 0.27
_SPECK = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def evidence(contrast: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Rescale a map of contrast so that values above 1 speak for lesion."""
    fade = np.exp(-_CORNER_FADE * eccentricity(*view.shape) ** 2)
    score = cv2.pow(contrast * fade, _GAMMA)
    unit = float(score.max()) / 255 + 1e-9
    levels = cv2.convertScaleAbs(score, alpha=1 / unit)[view > 0]
    otsu = max(cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[0] * unit, 0.03)
    typical = _TYPICAL_CONTRAST**_GAMMA
    return score / (_THRESHOLD_FACTOR * otsu**_TRUST_IN_OTSU * typical ** (1 - _TRUST_IN_OTSU))


def central_regions(candidates: np.ndarray) -> np.ndarray:
    """The regions of a bool mask that are large and central enough to be the lesion, as uint8."""
    opened = cv2.morphologyEx(candidates.view(np.uint8), cv2.MORPH_OPEN, _SPECK)
    count, labels = cv2.connectedComponents(opened, connectivity=4)
    if count <= 2:
        return opened
    centrality = np.exp(-_CENTRE_PULL * eccentricity(*opened.shape))
    mass = np.bincount(labels.ravel(), centrality.ravel())
    mass[0] = 0
    return (mass >= _SMALLEST_SHARE * mass.max()).view(np.uint8).take(labels)
