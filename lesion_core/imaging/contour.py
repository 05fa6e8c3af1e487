"""Closed contours, as (N, 2) arrays of row and column.

Stored contours are fractions of the height and width: 0 and 1 are the picture's outer edges, so
one contour serves every size. In pixels, whole numbers are pixel centres.
"""

import cv2
import numpy as np


def rasterize(contour: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Fill a contour, to give a mask of any size.

    Parameters
    ----------
    contour
        (N, 2) rows and columns, as fractions of the height and width.
    shape
        The mask's height and width. Further entries, such as channels, are ignored.

    Returns
    -------
    np.ndarray
        A bool mask of the pixels whose centres lie inside the contour.

    Examples
    --------
    >>> left_half = np.array([[0, 0], [0, 0.5], [1, 0.5], [1, 0]])
    >>> rasterize(left_half, (1, 4)).tolist()
    [[True, True, False, False]]
    """
    height, width = shape[:2]
    # cv2.fillPoly also paints the pixels that the outline touches, which inflates small masks.
    tail = np.asarray(contour, np.float64).reshape(-1, 2) * (height, width) - 0.5
    head = np.roll(tail, -1, axis=0)
    first, last = (np.ceil(end[:, 0]).clip(0, height).astype(np.intp) for end in (tail, head))
    counts = np.abs(last - first)
    side = np.repeat(np.arange(len(tail)), counts)
    rows = np.arange(len(side)) + (np.minimum(first, last) - counts.cumsum() + counts)[side]
    run = (head - tail)[side]
    columns = tail[side, 1] + (rows - tail[side, 0]) * run[:, 1] / run[:, 0]
    crossings = rows * width + np.ceil(columns).clip(0, width).astype(np.intp)
    order = crossings.argsort()
    winding = np.sign(last - first)[side][order].cumsum()
    lengths = np.diff(crossings[order], prepend=0, append=height * width)
    return np.repeat(np.append(False, winding != 0), lengths).reshape(height, width)


def to_fractions(contour: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert a contour from the pixels of an image of `shape` to fractions."""
    return ((contour + 0.5) / shape[:2]).clip(0, 1).astype(np.float32)


def hull(mask: np.ndarray) -> np.ndarray:
    """The convex hull, in pixels, of a uint8 mask that is not empty."""
    regions, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.convexHull(np.concatenate(regions))[:, 0, ::-1].astype(np.float32)


def resample(contour: np.ndarray, points: int) -> np.ndarray:
    """Resample a contour to `points` evenly spaced points."""
    closed = np.concatenate([contour, contour[:1]], dtype=np.float32).view(np.complex64)[:, 0]
    travelled = np.zeros(len(closed))
    np.cumsum(np.abs(closed[1:] - closed[:-1]), out=travelled[1:])
    even = np.interp(np.arange(points) * (travelled[-1] / points), travelled, closed)
    return even.astype(np.complex64).view(np.float32).reshape(points, 2)


def area(contour: np.ndarray) -> float:
    """The area enclosed, in the square of the contour's unit."""
    return cv2.contourArea(np.ascontiguousarray(contour, np.float32))


def grow(contour: np.ndarray, distance: float) -> np.ndarray:
    """Move every point outwards along its normal; inwards if `distance` is negative."""
    contour = np.ascontiguousarray(contour, np.float32)
    wrapped = np.concatenate([contour[-2:], contour, contour[:2]]).view(np.complex64)
    tangent = wrapped[4:] - wrapped[:-4]
    outwards = -1j if cv2.contourArea(contour, oriented=True) > 0 else 1j
    shift = tangent * (outwards * distance) / (np.abs(tangent) + 1e-6)
    return contour + shift.astype(np.complex64).view(np.float32)
