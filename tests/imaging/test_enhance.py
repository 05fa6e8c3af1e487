import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from lesion_core.imaging.enhance import enhance
from lesion_core.imaging.synthetic import draw
from lesion_core.recipes.imaging import Imaging

PHOTO = draw(0, 1)[0]


def test_is_a_mean_filter_then_clahe_on_the_lightness_of_ycbcr():
    colours = cv2.cvtColor(cv2.blur(PHOTO, (5, 5)), cv2.COLOR_RGB2YCrCb)
    colours[..., 0] = cv2.createCLAHE(2.0, (8, 8)).apply(colours[..., 0].copy())
    expected = cv2.cvtColor(colours, cv2.COLOR_YCrCb2RGB)
    assert np.abs(enhance(PHOTO).astype(int) - expected).max() <= 2


def test_raises_faint_contrast():
    faint = PHOTO // 4 + 100
    assert enhance(faint)[..., 1].std() > 1.2 * faint[..., 1].std()


def test_both_steps_can_be_turned_off():
    assert (enhance(PHOTO, Imaging(mean_filter=1, clip_limit=0)) == PHOTO).all()


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 16))
def test_keeps_the_shape_and_leaves_its_input_alone(height, width, tiles):
    image = PHOTO[:height, :width].copy()
    result = enhance(image, Imaging(tiles=tiles))
    assert result.shape == image.shape and result.dtype == np.uint8
    assert (image == PHOTO[:height, :width]).all()


def test_an_even_filter_is_refused():
    with pytest.raises(ValidationError, match="odd"):
        Imaging(mean_filter=4)
