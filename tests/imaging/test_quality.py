import csv

import cv2
import numpy as np
import pytest
import simplejpeg
from helpers import SHARED, needs_shared

from lesion_core.imaging.decode import decode
from lesion_core.imaging.quality import LEAST_DETAIL, detail
from lesion_core.imaging.synthetic import KINDS, draw
from lesion_core.recipes.imaging import Imaging

PHOTOS = [draw(kind, 0, shape=(450, 600))[0] for kind in range(len(KINDS))]


def jpeg(pixels, quality=75):
    return decode(simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420")).pixels


def blur(pixels, sigma=4):
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def shrink(pixels, width):
    return cv2.resize(pixels, (width, width * 3 // 4), interpolation=cv2.INTER_AREA)


def noise(pixels, sigma):
    grain = np.random.default_rng(0).normal(0, sigma, (*pixels.shape[:2], 1))
    return (pixels + grain).round().clip(0, 255).astype(np.uint8)


def ring(pixels, radius=225):
    return pixels * cv2.circle(np.zeros_like(pixels), (300, 225), radius, (1, 1, 1), -1)


def caption(pixels):
    return cv2.putText(pixels.copy(), "Left arm 2024-03-01", (20, 420), 0, 1, (255,) * 3, 2)


HARMLESS = {
    "untouched": lambda pixels: pixels,
    "224 px": lambda pixels: jpeg(shrink(pixels, 224)),
    "faint": lambda pixels: pixels // 2 + 100,
    "ring": ring,
    "caption": caption,
}
HARMFUL = {
    "blur": blur,
    "blur and blocks": lambda pixels: jpeg(blur(pixels)),
    "wide blur and blocks": lambda pixels: jpeg(blur(pixels, 10)),
    "blur and noise": lambda pixels: jpeg(noise(blur(pixels), 4), 90),
    "blur and ring": lambda pixels: ring(blur(pixels)),
    "blur and caption": lambda pixels: caption(blur(pixels)),
    "100 px wide": lambda pixels: shrink(pixels, 100),
    "100 px high": lambda pixels: shrink(pixels, 134),
    "enlarged": lambda pixels: cv2.resize(
        shrink(pixels, 64), (600, 450), interpolation=cv2.INTER_CUBIC
    ),
    "dark": lambda pixels: pixels // 50,
    "black but for a spot": lambda pixels: ring(pixels, 50),
    "white but for a spot": lambda pixels: ~ring(~pixels, 50),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_sharp_picture_passes(change):
    assert min(detail(HARMLESS[change](photo)) for photo in PHOTOS) >= LEAST_DETAIL


@pytest.mark.parametrize("change", HARMFUL)
def test_a_poor_picture_is_flagged(change):
    assert max(detail(HARMFUL[change](photo)) for photo in PHOTOS) < LEAST_DETAIL


@pytest.mark.parametrize("line", [np.ones((1, 31)), np.eye(21)], ids=["level", "slanting"])
def test_motion_lowers_the_detail(line):
    for photo in PHOTOS:
        assert detail(cv2.filter2D(photo, -1, line / line.sum())) < 0.7 * detail(photo)


def test_detail_follows_the_resolution():
    """Noise with the spectrum of skin, cut off where a picture of each side would end."""
    cycles = 450 * np.hypot(np.fft.fftfreq(450)[:, None], np.fft.rfftfreq(600))
    spectrum = np.fft.rfft2(np.random.default_rng(0).normal(size=(450, 600))) / (1 + cycles)
    for side in (100, 150, 200, 300):
        grey = np.fft.irfft2(spectrum * (2 * cycles <= side))
        grey = (128 + 30 * grey / grey.std()).clip(0, 255).astype(np.uint8)
        assert side <= detail(np.dstack([grey] * 3)) <= 1.3 * side


@pytest.mark.parametrize("shape", [(1, 1800), (16, 16), (56, 56), (63, 250), (1800, 450)])
def test_any_picture_gives_a_positive_number_up_to_its_side(shape):
    grain = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    for pixels in (grain, np.zeros_like(grain), np.full_like(grain, 255)):
        assert 0 < detail(pixels) <= min(shape)


def working_picture(path):
    return decode(path.read_bytes(), size=Imaging().size).pixels


@needs_shared
@pytest.mark.parametrize("folder", ["isic2019", "milk10k"])
def test_real_pictures_pass(folder):
    paths = sorted((SHARED / folder / "images").glob("*.jpg"))[:200]
    assert np.mean([detail(working_picture(path)) < LEAST_DETAIL for path in paths]) <= 0.01


@needs_shared
def test_real_melanomas_are_flagged_when_blurred():
    with (SHARED / "milk10k" / "labels.csv").open(newline="") as lines:
        names = [row["image"] for row in csv.DictReader(lines) if row["label"] == "MEL"]
    for name in names[:12]:
        pixels = working_picture(SHARED / "milk10k" / "images" / f"{name}.jpg")
        assert max(detail(jpeg(blur(pixels, sigma))) for sigma in (4, 10)) < LEAST_DETAIL
        assert detail(pixels) >= LEAST_DETAIL
