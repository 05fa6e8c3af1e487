import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import points_in_poly

from lesion_core.imaging.contour import area, grow, rasterize, resample

SQUARE = np.array([[0, 0], [0, 1], [1, 1], [1, 0]], np.float32)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 999), st.booleans())
def test_a_mask_holds_the_pixels_whose_centres_are_inside(height, width, seed, backwards):
    random = np.random.default_rng(seed)
    angle = (np.arange(12) + random.random(12)) * np.pi / 6
    star = 0.5 + random.uniform(0.1, 0.8, (12, 1)) * np.c_[np.sin(angle), np.cos(angle)]
    centres = (np.indices((height, width)).reshape(2, -1).T + 0.5) / (height, width)
    mask = rasterize(star[::-1] if backwards else star, (height, width, 3))
    assert mask.dtype == bool
    assert (mask == points_in_poly(centres, star).reshape(height, width)).all()


def test_whole_and_empty_contours():
    assert rasterize(SQUARE, (7, 9)).all()
    assert not rasterize(SQUARE * 0, (7, 9)).any()
    assert not rasterize(SQUARE[:0], (7, 9)).any()


def test_resampling_spaces_points_evenly():
    points = resample(10 * SQUARE, 40)
    assert np.linalg.norm(points - np.roll(points, 1, axis=0), axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("direction", [1, -1])
def test_growing_goes_outwards_in_either_direction(direction):
    square = resample(20 * SQUARE, 160)[::direction]
    assert area(grow(square, 1)) == pytest.approx(22**2, rel=0.01)
    assert area(grow(square, -1)) == pytest.approx(18**2, rel=0.01)
