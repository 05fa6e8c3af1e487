"""The outline of a lesion: an automatic start, an edge map, its GVF field and a snake."""

from typing import NamedTuple

import cv2
import numpy as np

from lesion_core.imaging.contour import grow, hull, resample, to_fractions
from lesion_core.imaging.contrast import contrast
from lesion_core.imaging.field_of_view import field_of_view
from lesion_core.imaging.gvf import gvf
from lesion_core.imaging.settings import Segmentation
from lesion_core.imaging.snake import snake
from lesion_core.imaging.start import central_regions, evidence

_DEFAULTS = Segmentation()


class Outline(NamedTuple):
    """A float32 (N, 2) contour in fractions of height and width, and any reason to doubt it."""

    contour: np.ndarray
    doubt: str


def segment(
    image: np.ndarray, settings: Segmentation = _DEFAULTS, *, probability: np.ndarray | None = None
) -> Outline:
    """Outline the lesion in a raw RGB uint8 image."""
    aspect = np.clip(image.shape[1] / image.shape[0], 1 / 8, 8) ** 0.5
    width, height = 4 * round(27.7 * aspect), 4 * round(27.7 / aspect)
    small = cv2.resize(image, (2 * width, 2 * height))
    small = cv2.morphologyEx(small, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    small = cv2.medianBlur(cv2.resize(small, (width, height)), 5)
    view = field_of_view(small)
    if probability is None:
        level = evidence(contrast(small, view), view)
    else:
        level = 2 * cv2.resize(np.asarray(probability, np.float32), (width, height))
    region = central_regions(level > 1)
    if not region.any():
        return Outline(to_fractions(hull(view), view.shape), "no lesion stands out")
    inside = cv2.resize(np.tanh((level - 1) / 0.1) * 0.5 + 0.5, None, fx=0.5, fy=0.5)
    edges = cv2.magnitude(cv2.Sobel(inside, -1, 1, 0), cv2.Sobel(inside, -1, 0, 1)) / 4
    field = gvf(edges, mu=settings.mu, cycles=1)
    force = 0.2 * field / (np.linalg.norm(field, axis=2, keepdims=True) + 0.03)
    start = resample(hull(region), settings.points) / 2 - 0.25
    contour = snake(
        force, start, steps=settings.steps, tension=settings.tension, rigidity=settings.rigidity
    )
    return Outline(to_fractions(grow(contour, settings.margin / 2), edges.shape), "")
