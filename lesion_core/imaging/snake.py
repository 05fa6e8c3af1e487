"""A closed active contour (Kass, Witkin and Terzopoulos, Int. J. Computer Vision 1, 1988).

The contour x moves until its own stiffness balances an external force:

    dx/dt = tension * x'' - rigidity * x'''' + force(x)
"""

from functools import lru_cache

import cv2
import numpy as np

from lesion_core.imaging.contour import resample

_RESAMPLE_EVERY = 6


def snake(
    force: np.ndarray, start: np.ndarray, *, steps: int, tension: float, rigidity: float
) -> np.ndarray:
    """Move `start`, (N, 2) in pixels, through a (height, width, 2) `force` in pixels a step.

    Both hold rows, then columns. Raising `tension` shortens the contour and raising `rigidity`
    rounds it. The result has N points, all inside the picture.
    """
    # OpenCV samples at (column, row), so the loop works in that order.
    field = cv2.merge(cv2.split(np.asarray(force, np.float32))[::-1])
    contour = np.array(start[:, ::-1], np.float32, order="C")
    limit = np.array(force.shape[1::-1], np.float32) - 0.5
    implicit = _implicit_step(len(contour), tension, rigidity)
    for step in range(steps):
        if step % _RESAMPLE_EVERY == 0:
            # Points crowd at strong edges, and would leave too few to enter a hollow.
            contour = resample(contour.clip(-0.5, limit), len(contour))
        contour = implicit @ (contour + _sample(field, contour))
    return np.ascontiguousarray(contour.clip(-0.5, limit)[:, ::-1])


def _sample(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    return cv2.remap(
        field, points[None], np.empty(0), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )[0]


@lru_cache(maxsize=8)
def _implicit_step(points: int, tension: float, rigidity: float) -> np.ndarray:
    """The inverse of (I + stiffness). It is circulant, so a Fourier transform inverts it."""
    curvature = 2 - 2 * np.cos(2 * np.pi * np.arange(points) / points)
    kernel = np.fft.ifft(1 / (1 + tension * curvature + rigidity * curvature**2)).real
    # Subnormal numbers would slow every step.
    kernel[np.abs(kernel) < 1e-12] = 0
    index = np.arange(points)
    return kernel[index[:, None] - index].astype(np.float32)
