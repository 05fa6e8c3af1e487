"""The part of a picture that shows skin, inside the black ring of a dermatoscope."""

import cv2
import numpy as np

_RING_BRIGHTNESS = 0.45
_RIM = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))


def field_of_view(image: np.ndarray) -> np.ndarray:
    """Mask the field of view of a small RGB image: uint8 0 and 1, convex, and never empty."""
    red, green, blue = cv2.split(image)
    value = cv2.max(cv2.max(red, green), blue)
    sample = np.sort(value[::4, ::4], axis=None, kind="stable")
    lit = (value > _RING_BRIGHTNESS * sample[len(sample) * 4 // 5]).view(np.uint8)
    everything = np.ones_like(lit)
    if lit[[0, 0, -1, -1], [0, -1, 0, -1]].all():
        return everything
    # The hull keeps a black lesion in view; the floor on area drops captions printed on the ring.
    regions, _ = cv2.findContours(lit, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    regions = [region for region in regions if cv2.contourArea(region) > 0.02 * lit.size]
    if not regions:
        return everything
    view = cv2.fillConvexPoly(np.zeros_like(lit), cv2.convexHull(np.concatenate(regions)), 1)
    view = cv2.erode(view, _RIM)
    return view if cv2.countNonZero(view) > 0.02 * lit.size else everything
