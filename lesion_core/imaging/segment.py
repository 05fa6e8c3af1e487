"""Segment a lesion with an initial contour, an edge map, its GVF field and a snake."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from lesion_core.imaging.border import edge_map, membership
from lesion_core.imaging.contour import area, grow, hull, rasterize, resample, to_fractions
from lesion_core.imaging.contrast import contrast, skin_difference
from lesion_core.imaging.enhance import enhance
from lesion_core.imaging.field_of_view import field_of_view
from lesion_core.imaging.gvf import gvf
from lesion_core.imaging.snake import snake
from lesion_core.imaging.start import central_regions, evidence
from lesion_core.recipes.imaging import Imaging, Segmentation

_DEFAULTS = Segmentation()
# Pixels in the snake's grid: 64x48 for a 4:3 picture. The initial contour is found at twice that
# size, and hairs are removed at four times.
_GRID_PIXELS = 3072
_GRID_ENHANCEMENT = Imaging(mean_filter=3, tiles=4)
_HAIR = np.ones((5, 5), np.uint8)
_EVIDENCE_WEIGHT = 0.2
_SPEED = 0.7
_WEAK_FIELD = 0.07
# With less contrast than this over its surroundings, an outline is little better than none.
_LEAST_RATIO = 2.0
_SMALLEST_SHARE = 0.0005
_LARGEST_SHARE = 0.92


class Outline(NamedTuple):
    """A float32 (N, 2) contour in fractions of height and width, and any reason to doubt it."""

    contour: np.ndarray
    doubt: str


_NOTHING = Outline(np.empty((0, 2), np.float32), "nothing stands out from the skin")


def segment(
    image: np.ndarray, settings: Segmentation = _DEFAULTS, *, probability: np.ndarray | None = None
) -> Outline:
    """Outline the lesion in an image.

    Parameters
    ----------
    image
        RGB uint8 of any size, not enhanced.
    settings
        The parameters of the GVF field and the snake.
    probability
        The edge network's map, of any (rows, columns), covering the whole image. It replaces
        colour as the source of the initial contour and the edges.

    Returns
    -------
    Outline
        If `doubt` is not empty, it says why `contour` is the whole field of view instead.

    Examples
    --------
    >>> from lesion_core.imaging.synthetic import draw
    >>> outline = segment(draw(0, seed=1)[0])
    >>> outline.contour.shape, outline.doubt
    ((64, 2), '')
    """
    detailed = cv2.resize(image, _grid(image.shape, 4)[::-1], interpolation=cv2.INTER_LINEAR)
    # Closing removes thin dark lines, such as hairs and a ruler's marks; the median removes glare.
    clean = cv2.medianBlur(_halve(cv2.morphologyEx(detailed, cv2.MORPH_CLOSE, _HAIR)), 5)
    view = field_of_view(clean)
    if probability is None:
        outline = _from_colour(clean, view, settings)
    else:
        outline = _from_probability(probability, view, settings)
    doubt = outline.doubt or _doubt_size(outline.contour, view)
    return Outline(_whole(view), doubt) if doubt else outline


def _from_colour(clean: np.ndarray, view: np.ndarray, settings: Segmentation) -> Outline:
    difference = skin_difference(clean, view)
    distance = contrast(difference, view)
    level = evidence(distance, view)
    regions = central_regions(level)
    if not regions.any():
        return _NOTHING
    start = to_fractions(hull(regions), view.shape)

    features = cv2.merge([_halve(difference), _EVIDENCE_WEIGHT * _halve(level)])
    belongs = membership(features, rasterize(start, features.shape).view(np.uint8), _halve(view))
    edges = edge_map(belongs, enhance(_halve(clean), _GRID_ENHANCEMENT))
    contour = _settle(start, edges, settings)
    contour = to_fractions(grow(contour, settings.margin * math.sqrt(area(contour))), edges.shape)

    inside = rasterize(contour, view.shape).view(np.uint8)
    lesion, skin = (cv2.mean(distance, mask)[0] for mask in (inside, cv2.subtract(view, inside)))
    return Outline(contour, "too like the skin around it" if lesion < _LEAST_RATIO * skin else "")


def _from_probability(probability: np.ndarray, view: np.ndarray, settings: Segmentation) -> Outline:
    belongs = cv2.resize(np.nan_to_num(probability).astype(np.float32), view.shape[::-1]) * view
    regions = central_regions(2 * belongs)
    if not regions.any():
        return _NOTHING
    # The network's edges are sharp enough for the finer grid, and already hold the experts' margin.
    contour = _settle(to_fractions(hull(regions), view.shape), edge_map(belongs), settings)
    return Outline(to_fractions(contour, view.shape), "")


def _settle(start: np.ndarray, edges: np.ndarray, settings: Segmentation) -> np.ndarray:
    """Run the snake on the grid of `edges`, from a start in fractions to a contour in pixels."""
    field = gvf(edges, mu=settings.mu, cycles=3)
    # Far from an edge the field is weak but points the right way, so its strength is evened out.
    strength = np.sqrt(cv2.transform(field * field, np.ones((2, 2))))
    return snake(
        _SPEED * field / (strength + _WEAK_FIELD),
        resample(start * edges.shape - 0.5, settings.points),
        steps=settings.steps,
        tension=settings.tension,
        rigidity=settings.rigidity,
    )


def _doubt_size(contour: np.ndarray, view: np.ndarray) -> str:
    share = area(contour) * view.size / cv2.countNonZero(view)
    if share < _SMALLEST_SHARE:
        return "the outline shrank to a speck"
    if share > _LARGEST_SHARE:
        return "the outline fills the field of view"
    return ""


def _whole(view: np.ndarray) -> np.ndarray:
    # Scaled so that the outermost pixels' centres land on the picture's edges.
    return hull(view) / (np.array(view.shape, np.float32) - 1)


def _grid(shape: tuple[int, ...], factor: int) -> tuple[int, int]:
    """The shape of the snake's grid, times `factor`. Even sides save the multigrid some padding."""
    stretch = math.sqrt(min(max(shape[1] / shape[0], 1 / 8), 8))
    half = math.sqrt(_GRID_PIXELS) / 2
    return 2 * factor * round(half / stretch), 2 * factor * round(half * stretch)


def _halve(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
