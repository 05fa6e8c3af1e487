"""Drawn lesions for the demo and for tests. They resemble no patient and no diagnosis."""

from typing import NamedTuple

import cv2
import numpy as np


class _Look(NamedTuple):
    """A kind's mean appearance. Lesions scatter around it, so that the kinds overlap."""

    absorption: tuple[float, float, float]
    raggedness: float
    network: float
    blotches: float
    dots: float
    vessels: float


_LOOKS = {
    "synthetic-reticular": _Look((0.42, 0.68, 0.88), 0.05, 0.55, 0.10, 0.05, 0.0),
    "synthetic-blotchy": _Look((0.62, 0.82, 0.92), 0.15, 0.15, 0.60, 0.15, 0.0),
    "synthetic-globular": _Look((0.38, 0.60, 0.85), 0.07, 0.05, 0.12, 0.90, 0.0),
    "synthetic-vascular": _Look((0.22, 0.58, 0.55), 0.09, 0.03, 0.20, 0.08, 0.9),
}
KINDS = tuple(_LOOKS)

# A lesion is drawn once on a square of skin, and each view photographs that square.
_SIDE = 256


def draw(
    kind: int, seed: int, *, view: int = 0, shape: tuple[int, int] = (225, 300)
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a lesion of `KINDS[kind]`, as an RGB uint8 image of `shape` and its bool mask.

    `kind` and `seed` fix the lesion and skin. `view` changes the angle, distance, light and hairs.
    """
    lesion = np.random.default_rng([kind, seed])
    camera = np.random.default_rng([kind, seed, view, 1])
    density, inside = _lesion(_LOOKS[KINDS[kind]], lesion)
    skin = np.array([0.12, 0.38, 0.48]) * lesion.uniform(0.6, 1.7) + lesion.normal(0, 0.025, 3)
    hairiness = lesion.choice([0, 1.5, 6], p=[0.4, 0.4, 0.2])

    height, width = shape
    zoom = min(shape) / _SIDE * camera.uniform(0.95, 1.15)
    pose = cv2.getRotationMatrix2D((_SIDE / 2, _SIDE / 2), camera.uniform(0, 360), zoom)
    pose[:, 2] += np.array([width, height]) * camera.uniform(0.45, 0.55, 2) - _SIDE / 2
    density = cv2.warpAffine(density, pose, (width, height))
    mask = cv2.warpAffine(inside, pose, (width, height)) > 0.5

    rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    shade = camera.uniform(0, 0.1) * (rows**2 + columns**2) + camera.normal(0, 0.03) * columns
    texture = 0.025 * _noise(camera, shape, 22) + 0.02 * _noise(camera, shape, 3)
    density += texture[..., None] * np.array([0.6, 1.1, 1.2], np.float32)
    density += (shade + _hair_density(camera, shape, camera.poisson(hairiness)))[..., None]
    density += skin + camera.normal(0, 0.02, 3)
    light = cv2.GaussianBlur(255 * np.exp(-density), (0, 0), camera.uniform(0.4, 0.8))
    light = light + 1.5 * camera.standard_normal((*shape, 1), np.float32)
    return light.clip(0, 255).astype(np.uint8), mask


def _lesion(look: _Look, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The optical density that the lesion adds to its square, and how far inside each pixel is."""
    square = (_SIDE, _SIDE)
    rows, columns = np.indices(square, np.float32) / (_SIDE / 2) - 1
    radius = np.hypot(rows, columns * random.uniform(1, 1.35)) / random.uniform(0.38, 0.66)
    raggedness = look.raggedness * random.uniform(0.5, 1.3)
    radius *= 1 + raggedness * _noise(random, square, 40).clip(-2, 2)
    inside = 0.5 + 0.5 * np.tanh((1 - radius) / random.uniform(0.05, 0.14))

    def strength(mean: float) -> float:
        return max(0, mean * random.uniform(0.35, 1.3) + random.normal(0, 0.08))

    pigment = 1 + 0.08 * _noise(random, square, 12) + 0.25 * (1 - radius).clip(0)
    pigment += strength(look.network) * (np.exp(-6 * _noise(random, square, 6) ** 2) - 0.3)
    pigment += strength(look.dots) * (2 * _noise(random, square, 7) - 1.8).clip(0, 1)
    absorption = (look.absorption + random.normal(0, 0.05, 3)) * random.uniform(0.65, 1.25)
    blotches = strength(look.blotches) * (1.5 * _noise(random, square, 30)).clip(-0.5, 1.2)
    vessels = strength(look.vessels) * np.exp(-50 * _noise(random, square, 26) ** 2)
    colours = np.array([absorption, (1.1, 0.9, 0.65), (0.15, 0.8, 0.7)]).T
    layers = np.dstack([pigment, blotches, vessels]) * inside[..., None]
    return cv2.transform(layers, colours), inside


def _noise(random: np.random.Generator, shape: tuple[int, int], grain: int) -> np.ndarray:
    """Smooth noise of about unit variance, with features `grain` pixels across."""
    coarse = random.standard_normal((shape[0] // grain + 2, shape[1] // grain + 2), np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _hair_density(random: np.random.Generator, shape: tuple[int, int], count: int) -> np.ndarray:
    canvas = np.zeros(shape, np.uint8)
    along = np.linspace(0, 1, 24)[:, None]
    for _ in range(count):
        root, bend, tip = random.uniform(-0.2, 1.2, (3, 2)) * shape[::-1]
        curve = (1 - along) ** 2 * root + 2 * along * (1 - along) * bend + along**2 * tip
        darkness = int(random.integers(100, 255))
        cv2.polylines(canvas, [(16 * curve).astype(np.int32)], False, darkness, 1, cv2.LINE_AA, 4)
    return canvas / np.float32(200)
