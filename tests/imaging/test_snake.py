import cv2
import numpy as np
import pytest

from lesion_core.imaging.contour import area, rasterize, to_fractions
from lesion_core.imaging.gvf import gvf
from lesion_core.imaging.snake import snake

SHAPE = (64, 80)
CENTRE = np.array([32, 40])


def circle(radius, points=120):
    angle = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return CENTRE + radius * np.column_stack([np.sin(angle), np.cos(angle)])


def edge_map(mask):
    edges = np.hypot(*np.gradient(cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1)))
    return edges / edges.max()


def settle(field, start):
    force = 0.5 * field / (np.linalg.norm(field, axis=2, keepdims=True) + 1e-3)
    return snake(force, start, steps=300, tension=0.1, rigidity=0.1)


@pytest.mark.parametrize("radius", [7, 29])
def test_finds_a_disc_from_inside_and_outside(radius):
    disc = np.hypot(*(np.indices(SHAPE) - CENTRE[:, None, None])) <= 18
    found = settle(gvf(edge_map(disc)), circle(radius))
    assert np.linalg.norm(found - CENTRE, axis=1) == pytest.approx(18, abs=0.7)


def test_enters_a_hollow_that_a_plain_snake_cannot():
    shape = np.zeros(SHAPE, bool)
    shape[14:50, 20:60] = True
    hollow = np.s_[14:38, 33:47]
    shape[hollow] = False
    edges = edge_map(shape)
    plain = np.stack(np.gradient(cv2.GaussianBlur(edges, (0, 0), 2)), axis=-1)

    with_gvf, without = (
        rasterize(to_fractions(settle(field, circle(28)), SHAPE), SHAPE)
        for field in (gvf(edges, cycles=6), plain)
    )
    assert without[hollow].mean() > 0.7
    assert with_gvf[hollow].mean() < 0.1
    assert (with_gvf & shape).sum() / (with_gvf | shape).sum() > 0.93


def test_tension_shrinks_a_free_contour_as_the_equation_says():
    found = snake(np.zeros((*SHAPE, 2)), circle(20, 40), steps=10, tension=1, rigidity=0)
    shrink = (1 + (2 * np.pi / 40) ** 2) ** -10
    assert area(found) / area(circle(20, 40)) == pytest.approx(shrink**2, rel=0.01)


def test_rigidity_smooths_without_shrinking():
    rough = circle(20, 60) + np.random.default_rng(0).normal(0, 0.7, (60, 2))
    found = snake(np.zeros((*SHAPE, 2)), rough, steps=10, tension=0, rigidity=5)
    radii = np.linalg.norm(found - CENTRE, axis=1)
    assert radii.std() < 0.3 and radii.mean() == pytest.approx(20, abs=0.5)


def test_stays_inside_the_picture():
    found = snake(np.ones((*SHAPE, 2)), circle(20), steps=200, tension=0.1, rigidity=0.1)
    assert found == pytest.approx(np.broadcast_to([63.5, 79.5], found.shape), abs=1e-3)
