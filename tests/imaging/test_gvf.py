import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import spsolve

from lesion_core.imaging.gvf import gvf


def direct(edges, mu):
    """Xu and Prince's equation as one sparse system."""

    def second_difference(n):
        step = sparse.csr_array(np.diff(np.eye(n), axis=0))
        return step.T @ step

    height, width = edges.shape
    padded = np.pad(edges.astype(float), 1, mode="edge")
    gradient = np.stack(np.gradient(padded), axis=-1)[1:-1, 1:-1].reshape(-1, 2)
    weight = (gradient**2).sum(axis=1)
    stiffness = sparse.kronsum(second_difference(width), second_difference(height))
    system = (mu * stiffness + sparse.diags_array(weight)).tocsc()
    return spsolve(system, weight[:, None] * gradient).reshape(height, width, 2)


def ring(shape=(48, 64), radius=15):
    rows, columns = np.indices(shape)
    distance = np.hypot(rows - shape[0] // 2, columns - shape[1] // 2)
    return np.exp(-((distance - radius) ** 2) / 2).astype(np.float32)


def error(field, exact):
    return np.linalg.norm(field - exact) / np.linalg.norm(exact)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(5, 50), st.integers(5, 50), st.floats(0.02, 0.5), st.integers(0, 99))
def test_converges_to_the_direct_solution(height, width, mu, seed):
    specks = np.random.default_rng(seed).random((height, width), np.float32) ** 20
    edges = cv2.GaussianBlur(specks, (3, 3), 0)
    edges /= edges.max()
    assert error(gvf(edges, mu=mu, cycles=30), direct(edges, mu)) < 1e-3


@pytest.mark.parametrize(("cycles", "limit"), [(3, 0.02), (5, 0.001)])
def test_few_cycles_come_close(cycles, limit):
    assert error(gvf(ring(), mu=0.1, cycles=cycles), direct(ring(), 0.1)) < limit


def test_points_at_the_edge_from_far_on_either_side():
    field = gvf(ring())
    assert field[24, 2, 1] > 0 > field[24, 61, 1]
    assert field[24, 26, 1] < 0 < field[24, 38, 1]
    assert field[1, 32, 0] > 0 > field[46, 32, 0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (20, 31)])
def test_no_edges_give_no_field(shape):
    field = gvf(np.ones(shape))
    assert field.shape == (*shape, 2) and not field.any()
