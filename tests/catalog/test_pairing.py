"""The search for joins, on arrays. Images are synthetic unless a test needs the shared ones."""

import sys

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, SHARED, needs_shared
from PIL import Image

from lesion_core.catalog import neighbours
from lesion_core.catalog.fingerprint import as_array, fingerprint, near_pairs
from lesion_core.catalog.pairing import Gallery, search
from lesion_core.imaging.alignment import COPY, agreement
from lesion_core.imaging.sketch import SKETCH, sketch
from lesion_core.imaging.synthetic import draw

sys.path.append(str(ROOT / "benchmarks"))
import altered


def drawn(number):
    return Image.fromarray(draw(number % 4, number)[0])


def sketches(pictures):
    return np.stack([sketch(np.asarray(picture)) for picture in pictures]).view(SKETCH)[:, 0]


def joins_of(pictures, features=None, made=None):
    prints = as_array([fingerprint(np.asarray(picture)) for picture in pictures])
    places = np.arange(0 if features is None else len(pictures))
    made, names = sketches(pictures) if made is None else made, list(range(len(pictures)))
    gallery = Gallery(names, prints, made, places, lambda rows, change: change(features[rows]))
    return [join for _, joins in search(gallery, names) for join in joins]


def real(count):
    table = pd.read_csv(SHARED / "isic2019/ISIC_2019_Training_Metadata.csv")
    paths = table.assign(path=[SHARED / f"isic2019/images/{name}.jpg" for name in table["image"]])
    paths = paths[[path.exists() for path in paths["path"]]].drop_duplicates("lesion_id")["path"]
    return [Image.open(path).convert("RGB") for path in paths[:count]]


@pytest.mark.parametrize("change", altered.COPIES[:-1])
def test_an_altered_copy_aligns_with_its_original_and_not_with_another_lesion(change):
    random = np.random.default_rng(0)
    for number in range(4):
        one, copy, other = sketches(
            [drawn(number), change(drawn(number), random), drawn(number + 4)]
        )
        assert min(agreement(one, copy), agreement(copy, one)) > COPY - 0.15
        assert agreement(other, copy) == 0


@pytest.mark.parametrize(
    "source", [lambda count: list(map(drawn, range(count))), pytest.param(real, marks=needs_shared)]
)
@pytest.mark.parametrize("overlay", altered.OVERLAYS)
def test_lesions_that_share_an_overlay_stay_apart_and_their_copies_are_found(overlay, source):
    pictures = list(map(overlay, source(90)))
    pictures += [picture.rotate(120) for picture in pictures[:10]]
    assert sorted(join[:2] for join in joins_of(pictures)) == [(n, 90 + n) for n in range(10)]


@needs_shared
def test_a_ring_does_not_make_real_lesions_fingerprints_copies_of_each_other():
    pictures = [np.asarray(altered.ring(picture)) for picture in real(120)]
    pictures.append(cv2.resize(pictures[0], (400, 300)))
    assert near_pairs(as_array(list(map(fingerprint, pictures)))).tolist() == [[0, 120]]


def test_the_index_for_large_collections_finds_the_copies_too(monkeypatch):
    monkeypatch.setattr(neighbours, "_FEW_QUERIES", 0)
    monkeypatch.setattr(neighbours, "_ROWS_COMPARED", 64)
    pictures = list(map(drawn, range(60)))
    pictures += [picture.transpose(Image.Transpose.TRANSVERSE) for picture in pictures]
    features = np.random.default_rng(0).standard_normal((120, 50), np.float32)
    assert sorted(join[:2] for join in joins_of(pictures, features)) == [
        (n, 60 + n) for n in range(60)
    ]


@pytest.mark.parametrize("rephotographed", [False, True])
def test_features_alone_join_only_where_lesions_are_photographed_again(rephotographed):
    """The first two pictures do not align, but have nearly the same features."""
    random, pictures = np.random.default_rng(0), list(map(drawn, range(150)))
    if rephotographed:
        pictures += [altered.photographed_again(picture, random) for picture in pictures[100:]]
    features = random.standard_normal((len(pictures), 300), np.float32)
    features[1] = features[0] + 0.3 * features[1]
    alike = [join[:2] for join in joins_of(pictures, features) if join.kind == "alike"]
    assert alike == [(0, 1)] * rephotographed


def test_a_picture_without_a_sketch_is_known_by_its_fingerprint():
    pictures = [drawn(0), drawn(1), drawn(0).resize((200, 150))]
    made = sketches(pictures)
    made[0] = np.zeros(1, SKETCH)[0]
    assert [join[:3] for join in joins_of(pictures, made=made)] == [(0, 2, "copy")]


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16), (450, 1800)])
@pytest.mark.parametrize("level", [0, 128, 255])
def test_blank_pictures_of_any_shape_join_nothing(shape, level):
    pictures = [np.full((*shape, 3), level, np.uint8)] * 7
    assert joins_of(pictures, np.ones((7, 20), np.float32)) == []
