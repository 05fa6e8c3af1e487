import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion_core.imaging.contour import rasterize
from lesion_core.imaging.decode import decode, decode_mask
from lesion_core.imaging.segment import segment
from lesion_core.imaging.synthetic import draw
from lesion_core.recipes.imaging import Segmentation

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
SHAPE = (300, 400)
SKIN, BROWN = (225, 175, 160), (140, 90, 65)


def jaccard(outline, truth):
    found = rasterize(outline.contour, truth.shape)
    return (found & truth).sum() / (found | truth).sum()


def disc(radius, centre=(150, 200)):
    rows, columns = np.indices(SHAPE)
    return np.hypot(rows - centre[0], columns - centre[1]) <= radius


def paint(mask, colour=BROWN, skin=SKIN):
    noise = np.random.default_rng(0).normal(0, 2, (*SHAPE, 3))
    return (np.where(mask[..., None], colour, skin) + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("mask", "colour", "skin", "least"),
    [
        (disc(80), BROWN, SKIN, 0.85),
        (disc(140), BROWN, SKIN, 0.85),
        (disc(20), BROWN, SKIN, 0.7),
        (disc(50, (90, 310)), BROWN, SKIN, 0.8),
        (disc(70), (215, 158, 135), SKIN, 0.85),
        (disc(70), (5, 5, 5), SKIN, 0.8),
        (disc(70), (60, 35, 25), (120, 85, 65), 0.85),
    ],
    ids=["plain", "large", "small", "off-centre", "faint", "black", "dark-skin"],
)
def test_finds_a_disc(mask, colour, skin, least):
    outline = segment(paint(mask, colour, skin))
    assert not outline.doubt
    assert jaccard(outline, mask) > least


@pytest.mark.parametrize("clutter", ["hair", "ruler", "ink", "ring", "shade"])
def test_clutter_leaves_the_outline_in_place(clutter):
    image = paint(disc(60))
    expected = rasterize(segment(image).contour, SHAPE)
    if clutter == "hair":
        for column in range(0, 400, 35):
            cv2.line(image, (column, 0), (400 - column // 2, 300), (40, 30, 25), 2)
    elif clutter == "ruler":
        image[260:290, 40:360][:, np.arange(320) % 20 < 4] = 20
    elif clutter == "ink":
        image[disc(25, (60, 70)) | disc(25, (240, 340))] = (80, 50, 140)
    elif clutter == "ring":
        image[~disc(145)] = 4
    else:
        image = (image * np.linspace(0.65, 1, 400)[:, None]).astype(np.uint8)
    assert jaccard(segment(image), expected) > 0.85


def test_the_snake_enters_a_bay_that_its_start_spans():
    mask = disc(95) & ~disc(55, (150, 275))
    start, settled = (segment(paint(mask), Segmentation(steps=n)) for n in (0, 60))
    assert jaccard(settled, mask) > jaccard(start, mask) + 0.05


def test_drawn_lesions():
    drawn = [draw(seed % 4, seed) for seed in range(16)]
    assert np.mean([jaccard(segment(image), mask) for image, mask in drawn]) > 0.82


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), SKIN])
def test_a_blank_picture_is_doubted_and_kept_whole(colour):
    outline = segment(paint(disc(-1), skin=colour))
    assert outline.doubt
    assert rasterize(outline.contour, SHAPE).all()


def test_a_doubted_outline_leaves_the_black_ring_out():
    outline = segment(paint(~disc(140), (0, 0, 0)))
    assert outline.doubt
    assert jaccard(outline, disc(140)) > 0.85


def test_a_probability_map_overrules_colour():
    wanted = disc(60, (140, 120))
    probability = cv2.resize(wanted.astype(np.float32), (128, 128), interpolation=cv2.INTER_AREA)
    assert jaccard(segment(paint(disc(50, (150, 280))), probability=probability), wanted) > 0.93


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_a_flat_probability_map_is_doubted(value):
    assert segment(paint(disc(60)), probability=np.full((128, 128), value)).doubt


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.integers(1, 500), st.integers(1, 500), st.integers(1, 30), st.integers(0, 999))
def test_any_picture_gives_the_same_valid_outline_twice(height, width, blocks, seed):
    random = np.random.default_rng(seed)
    tiles = (255 * random.random((blocks, blocks, 3)) ** random.uniform(0.1, 20)).astype(np.uint8)
    image = cv2.resize(tiles, (width, height), interpolation=cv2.INTER_NEAREST)
    contour, doubt = segment(image)
    assert contour.dtype == np.float32 and contour.shape[1] == 2
    assert ((contour >= 0) & (contour <= 1)).all()
    assert rasterize(contour, (200, 200)).any()
    again = segment(image)
    assert (again.contour == contour).all() and again.doubt == doubt


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("recipes.imaging", "numpy cv2"), ("imaging.segment", "scipy numba skimage torch")],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, lesion_core.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not set(heavy.split()) & set(loaded.split())


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the expert masks in ../shared/data")
@pytest.mark.parametrize(
    ("folder", "stride", "least"), [("isic2019", 15, 0.77), ("isic2017", 6, 0.8)]
)
def test_agrees_with_experts(folder, stride, least):
    scores = []
    for path in sorted((DATA / folder / "images").glob("*.jpg"))[::stride]:
        mask = DATA / folder / "masks" / f"{path.stem}_segmentation.png"
        outline = segment(decode(path.read_bytes(), size=450).pixels)
        scores.append(jaccard(outline, decode_mask(mask.read_bytes())))
    assert np.mean(scores) > least


def test_the_outline_does_not_depend_on_where_arrays_lie_in_memory():
    """A last bit can move a mask's border by a pixel, and the features with it."""
    for seed in range(8):
        image, outlines, padding = draw(seed % 4, seed)[0], set(), []
        for size in range(1, 9):
            padding.append(np.empty(12_288 + 16 * size, np.uint8))
            outlines.add(segment(image).contour.tobytes())
        assert len(outlines) == 1
