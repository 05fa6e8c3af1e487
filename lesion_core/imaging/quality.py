"""The effective resolution of a picture, to find those that are too poor to judge.

The power of sharp skin falls roughly as 1 / frequency². Blur and enlargement make it collapse
above some frequency, and twice that frequency is the number of pixels that the picture needs.
"""

from functools import lru_cache

import cv2
import numpy as np

from lesion_core.imaging.field_of_view import field_of_view

LEAST_DETAIL = 110.0
"""A picture whose `detail` is lower is too poor to judge. benchmarks/quality.py gives the rates."""

_TILES = 7  # across the shorter side
_LEAST_TILE = 8
_LEAST_TILES_IN_VIEW = 4
_DIRECTIONS = 4
# Cycles across a tile. The window spreads a tile's mean and slope over the first two.
_FREQUENCIES = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28])
_FIRST = 2
# A caption or a frame may fill the sharpest quarter of the tiles, and plain skin the rest.
_QUANTILE = 0.75
# Power has collapsed below this share of what the lower frequencies predict.
_COLLAPSE = 0.015
# Powers are in grey levels squared, so white noise has its variance at every frequency.
_JPEG_POWER = 2.0  # of the artefacts that quality 75 leaves in a picture of _USUAL_SIDE
_USUAL_SIDE = 450
_MOST_NOISE = 100.0
# The noise at a frequency is read this much higher up, and above the ridges of palms and soles.
_NOISE_STEP, _NOISE_FROM = 1.4, 10


def detail(pixels: np.ndarray) -> float:
    """Estimate how many pixels across its shorter side a picture really resolves.

    Parameters
    ----------
    pixels
        The decoded picture: RGB uint8 of shape (height, width, 3), never enlarged.

    Returns
    -------
    float
        A positive number, at most the shorter side. It is low for a picture that is defocused,
        shaken, small, enlarged from a small one, or almost wholly black or white. Compare it
        with `LEAST_DETAIL`.

    Examples
    --------
    >>> from lesion_core.imaging.synthetic import draw
    >>> image, _ = draw(0, seed=1)
    >>> detail(cv2.blur(image, (15, 15))) < LEAST_DETAIL < detail(image)
    True
    """
    side = min(pixels.shape[:2])
    tile = side // _TILES
    if tile < _LEAST_TILE:
        return float(side)
    top, left = (length % tile // 2 for length in pixels.shape[:2])
    rows, columns = (length // tile for length in pixels.shape[:2])
    pixels = pixels[top : top + rows * tile, left : left + columns * tile]

    spectra = _spectra(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), tile)
    spectra = np.sort(spectra[_in_view(pixels, rows, columns)], axis=0)
    power = spectra[int(_QUANTILE * len(spectra))]
    # Skin that is small in pixels has little power in a tile, and is still sharp for its size.
    floor = _JPEG_POWER * (side / _USUAL_SIDE) ** 2
    return float(side * min(1, 2 * _cutoff(power, floor) / tile))


def _in_view(pixels: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Which tiles are clear of the dermatoscope's ring, whose edge is sharp in any picture."""
    small = cv2.resize(pixels, (8 * columns, 8 * rows), interpolation=cv2.INTER_NEAREST)
    clear = field_of_view(small).reshape(rows, 8, columns, 8).all(axis=(1, 3)).ravel()
    # With next to nothing in view, the black tiles should count.
    return clear if np.count_nonzero(clear) >= _LEAST_TILES_IN_VIEW else np.ones_like(clear)


def _spectra(grey: np.ndarray, tile: int) -> np.ndarray:
    """Power by tile, direction and frequency. With so few frequencies, this beats an FFT."""
    waves, sectors = _waves(tile), _sectors(tile)
    rows, columns, count = grey.shape[0] // tile, grey.shape[1] // tile, len(waves) // 2
    # Many small products, as BLAS would start threads for a large one while images run in parallel.
    tiles = grey.astype(np.float32).reshape(rows, tile, columns, tile).swapaxes(1, 2)
    both = (waves @ tiles @ waves.T).reshape(rows, columns, 2, count, 2, count)
    (cos_cos, cos_sin), (sin_cos, sin_sin) = np.ascontiguousarray(both.transpose(2, 4, 0, 1, 3, 5))
    rightward = (cos_cos - sin_sin) ** 2 + (cos_sin + sin_cos) ** 2
    leftward = (cos_cos + sin_sin) ** 2 + (cos_sin - sin_cos) ** 2
    power = np.stack([rightward, leftward], axis=2).reshape(rows * columns, 1, -1)
    return (power @ sectors).reshape(rows * columns, _DIRECTIONS, -1)


def _cutoff(power: np.ndarray, floor: float) -> float:
    """The frequency at which power collapses in the worst direction; infinite if it never does."""
    # Motion blurs one direction only, and the edges of JPEG blocks spare the diagonals.
    frequencies = _FREQUENCIES[_FIRST : _FIRST + power.shape[1]]
    # Noise is as strong at a higher frequency, while skin is much weaker there.
    higher = np.searchsorted(frequencies, np.maximum(_NOISE_STEP * frequencies, _NOISE_FROM))
    noise = np.column_stack([power, np.zeros(len(power))])[:, higher]
    signal = power - np.minimum(noise, _MOST_NOISE)
    predicted = np.maximum.accumulate(signal * frequencies**2, axis=1) / frequencies**2
    margins = np.log(np.maximum(signal / np.maximum(_COLLAPSE * predicted, floor), 0.1))
    # A fine pigment network can pass for noise at one frequency, but a true collapse lasts.
    margins[:, :-1] = np.maximum(margins[:, :-1], margins[:, 1:] - np.log(2))

    lost = (margins < 0).any(axis=0)
    if not lost.any():
        return np.inf
    first = int(lost.argmax())
    if first == 0:
        return 1.0
    before, after = margins[margins[:, first] < 0, first - 1 : first + 1].T
    return float(np.interp((before / (before - after)).min(), (0, 1), frequencies[first - 1 :][:2]))


@lru_cache(maxsize=64)
def _waves(tile: int) -> np.ndarray:
    """Cosines, then sines, of the frequencies that fit in a tile, under a Hann window."""
    phase = 2 * np.pi * np.arange(tile) / tile
    window = 1 - np.cos(phase)
    angles = np.outer(_FREQUENCIES[tile > 2 * _FREQUENCIES], phase)
    waves = np.concatenate([np.cos(angles), np.sin(angles)]) * window / np.linalg.norm(window)
    return waves.astype(np.float32)


@lru_cache(maxsize=64)
def _sectors(tile: int) -> np.ndarray:
    """Weights that average a tile's two-dimensional spectrum by direction and frequency."""
    frequencies = _FREQUENCIES[tile > 2 * _FREQUENCIES]
    sign, down, across = np.meshgrid((1, -1), frequencies, frequencies, indexing="ij")
    vectors = (sign * across + 1j * down).reshape(-1, 1)
    # The extra ring takes the corners of the spectrum, which not every direction reaches.
    nearest = np.abs(np.abs(vectors) - [*frequencies, 1.15 * frequencies[-1]]).argmin(axis=1)
    rings = nearest[:, None] == np.arange(_FIRST, len(frequencies))
    lobes = np.cos(np.angle(vectors) - np.pi * np.arange(_DIRECTIONS) / _DIRECTIONS) ** 12
    lobes[(down * across).ravel() == 0] /= 2  # the axes appear under both signs
    weights = lobes[:, :, None] * rings[:, None, :]
    return (weights / weights.sum(axis=0)).reshape(len(vectors), -1).astype(np.float32)
