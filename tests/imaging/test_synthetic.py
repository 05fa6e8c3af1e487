import numpy as np
import pytest

from lesion_core.imaging.synthetic import KINDS, draw


def test_kinds_say_that_they_are_synthetic():
    assert len(set(KINDS)) == 4 and all(kind.startswith("synthetic-") for kind in KINDS)


@pytest.mark.parametrize("kind", range(4))
def test_the_mask_covers_the_darker_skin(kind):
    image, mask = draw(kind, 3, shape=(90, 130))
    assert image.shape == (90, 130, 3) and image.dtype == np.uint8
    assert mask.shape == (90, 130) and 0.03 < mask.mean() < 0.5
    assert image[mask].mean() < image[~mask].mean() - 20


def test_the_same_arguments_give_the_same_picture():
    assert (draw(2, 5, view=1)[0] == draw(2, 5, view=1)[0]).all()


def test_views_differ_but_show_the_same_lesion():
    def colour(seed, view):
        image, mask = draw(1, seed, view=view, shape=(90, 120))
        return image[mask].mean(axis=0)

    first, second = (np.array([colour(seed, view) for seed in range(8)]) for view in (0, 1))
    same = np.abs(first - second).mean()
    assert 0 < same < np.abs(first - np.roll(second, 1, axis=0)).mean() / 2
