"""Gradient vector flow (Xu and Prince, IEEE Trans. Image Processing 7(3), 1998).

The field v of an edge map f solves

    mu * laplacian(v) = |grad f|^2 * (v - grad f)

with no flow across the picture's border. The paper steps this equation in time, which moves
information one pixel a step. Conjugate gradients, with a multigrid cycle as the preconditioner,
reach the same steady state in a few steps.
"""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

_LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)
# Undamped Jacobi sweeps never remove a checkerboard; this weight on the centre is the usual 4/5.
_DAMPED = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], np.float32)
_SWEEPS = 2


class _Level(NamedTuple):
    """One grid of the equation `weight * v - laplacian(v) = source`."""

    weight: np.ndarray
    inverse_diagonal: np.ndarray


def gvf(edges: np.ndarray, *, mu: float = 0.05, cycles: int = 3) -> np.ndarray:
    """Compute the gradient vector flow of an edge map.

    Parameters
    ----------
    edges
        Edge strength in 0..1, of shape (height, width).
    mu
        Regularisation. Raising it smooths the field.
    cycles
        Solver iterations. Each brings the field several times nearer to the exact solution.

    Returns
    -------
    np.ndarray
        float32 of shape (height, width, 2): the row and column components.

    Examples
    --------
    >>> edges = np.zeros((9, 9))
    >>> edges[:, 4] = 1
    >>> np.sign(gvf(edges)[4, [0, 8], 1]).tolist()  # both sides point to the edge
    [1.0, -1.0]
    """
    gradient = _gradient(np.asarray(edges, np.float32))
    weight = cv2.transform(gradient * gradient, np.full((2, 2), 1 / mu, np.float32))
    levels = _levels(weight)
    residual = weight * gradient
    field, direction, response = (np.zeros_like(weight) for _ in range(3))
    energy = 1.0
    for _ in range(cycles):
        correction = _cycle(levels, residual)
        direction = correction - (np.vdot(correction, response) / energy) * direction
        response = _apply(levels[0], direction)
        energy = float(np.vdot(direction, response))
        if energy < 1e-20:
            break
        length = np.vdot(direction, residual) / energy
        field += length * direction
        residual -= length * response
    return field


def _gradient(edges: np.ndarray) -> np.ndarray:
    slope = partial(cv2.Sobel, edges, -1, ksize=1, scale=0.5, borderType=cv2.BORDER_REPLICATE)
    return cv2.merge([slope(dx=0, dy=1), slope(dx=1, dy=0)])


def _levels(weight: np.ndarray) -> list[_Level]:
    levels = []
    while weight.size > 2:
        levels.append(_Level(weight, 1 / (weight + 5)))
        weight = _restrict(weight)
    # A single cell has no neighbours, so one division solves it.
    return [*levels, _Level(weight, 1 / (weight + 1e-12))]


def _restrict(fine: np.ndarray) -> np.ndarray:
    """Sums over 2x2 cells, which also accounts for the doubled spacing."""
    height, width = fine.shape[:2]
    if height % 2 or width % 2:
        fine = cv2.copyMakeBorder(fine, 0, height % 2, 0, width % 2, cv2.BORDER_CONSTANT)
    return 4 * cv2.resize(fine, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_LINEAR)


def _prolong(coarse: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    fine = cv2.resize(coarse, None, fx=2, fy=2, interpolation=cv2.INTER_LINEAR)
    return fine[: shape[0], : shape[1]]


def _apply(level: _Level, field: np.ndarray) -> np.ndarray:
    laplacian = cv2.filter2D(field, -1, _LAPLACIAN, borderType=cv2.BORDER_REPLICATE)
    return level.weight * field - laplacian


def _relax(level: _Level, field: np.ndarray, source: np.ndarray, sweeps: int) -> np.ndarray:
    for _ in range(sweeps):
        field = cv2.filter2D(field, -1, _DAMPED, borderType=cv2.BORDER_REPLICATE)
        field += source
        field *= level.inverse_diagonal
    return field


def _cycle(levels: list[_Level], source: np.ndarray) -> np.ndarray:
    """One V-cycle, from a field of zeros."""
    level, *coarser = levels
    field = source * level.inverse_diagonal
    if not coarser:
        return field
    field = _relax(level, field, source, _SWEEPS - 1)
    field += _prolong(_cycle(coarser, _restrict(source - _apply(level, field))), field.shape)
    return _relax(level, field, source, _SWEEPS)
