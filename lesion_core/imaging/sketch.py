"""A picture's sketch: its SIFT keypoints and a tiny map of its texture, in one row of bytes.

It is all that `alignment` needs to tell whether two pictures show the same patch of skin.
"""

import cv2
import numpy as np

from lesion_core.imaging.views import resize

AREA, KEYPOINTS, CODE_BYTES = 128 * 96, 96, 32
SKETCH = np.dtype(
    [
        ("shape", "<u2", 2),  # of the texture
        ("count", "<u4"),  # of the keypoints, the most distinct first
        ("poses", "<f2", (KEYPOINTS, 4)),  # x, y, size and angle
        ("codes", "u1", (KEYPOINTS, CODE_BYTES)),
        ("texture", "u1", AREA // 2),  # four bits a pixel; 0 where there is no skin
    ]
)
_BLACK, _LEAST_PADDING = 20, 0.002
_SURROUND = (19, 19)  # pixels: slower changes of brightness are lighting


def sketch(image: np.ndarray) -> np.ndarray:
    """The sketch of an RGB image, as bytes that can be viewed as a `SKETCH`."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    rows = max(1, round((AREA * grey.shape[0] / grey.shape[1]) ** 0.5))
    shape = rows, AREA // rows
    grey = cv2.resize(
        resize(grey, (2 * rows, 2 * shape[1])), shape[::-1], None, 0, 0, cv2.INTER_AREA
    )
    skin = _not_padding(grey)
    contrast = (grey - _around(grey, skin)) * skin
    strength = np.abs(contrast)
    texture = _squashed(contrast, 1.5 * _around(strength, skin) + 1)
    made = np.zeros(1, SKETCH)
    levels = np.zeros(AREA, np.uint8)
    levels[: grey.size] = (np.rint(8 + 7 * texture) * skin).ravel()
    made["shape"], made["texture"] = shape, levels[::2] << 4 | levels[1::2]
    even = _squashed(contrast, 4 * strength.sum() / max(int(skin.sum()), 1) + 2)
    finder = cv2.SIFT.create(KEYPOINTS * 4 // 3, 3, 0.01, 10, 1.6, cv2.CV_8U)
    found, descriptors = finder.detectAndCompute((128 + 127 * even).astype(np.uint8), None)
    if found:
        # Large ones come first: they survive shrinking, and print and rulers have few of them.
        order = np.argsort([-point.response * point.size**0.5 for point in found], kind="stable")
        order = order[:KEYPOINTS]
        made["count"] = len(order)
        poses = [(*found[n].pt, found[n].size, np.radians(found[n].angle)) for n in order]
        made["poses"][0, : len(order)] = poses
        made["codes"][0, : len(order)] = _binary(descriptors[order])
    return made.view(np.uint8)


def texture_of(sketch: np.void) -> np.ndarray:
    """A sketch's texture as a uint8 image, from 1 to 15 on skin and 0 elsewhere."""
    rows, columns = map(int, sketch["shape"])
    levels = np.column_stack([sketch["texture"] >> 4, sketch["texture"] & 15])
    return levels.ravel()[: rows * columns].reshape(rows, columns)


def _not_padding(grey: np.ndarray) -> np.ndarray:
    """A uint8 mask without the black or flat regions at the border: rings, bars and corners."""
    flat = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) == 0
    count, regions = cv2.connectedComponents((flat | (grey < _BLACK)).view(np.uint8))
    padding = np.zeros(count, bool)
    padding[np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])] = True
    padding[0] = False
    padding &= np.bincount(regions.ravel()) > _LEAST_PADDING * grey.size
    return 1 - cv2.dilate(padding[regions].view(np.uint8), np.ones((7, 7), np.uint8))


def _around(values: np.ndarray, skin: np.ndarray) -> np.ndarray:
    """The mean of the skin near each pixel."""
    weights = skin.astype(np.float32)
    total, weight = (
        cv2.blur(cv2.blur(x, _SURROUND), _SURROUND) for x in (values * weights, weights)
    )
    return total / (weight + 1e-3)


def _squashed(contrast: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """From -1 to 1, whatever the exposure."""
    return contrast / np.sqrt(contrast**2 + scale**2)


def _binary(descriptors: np.ndarray) -> np.ndarray:
    """Two bits for each of SIFT's 128 bins: whether it is above the 40th and 75th percentiles."""
    limits = np.sort(descriptors, axis=1)[:, [51, 96]]
    return np.packbits((descriptors[:, None] > limits[..., None]).reshape(len(limits), -1), axis=1)


_CELLS = np.arange(CODE_BYTES).reshape(2, 4, 4)[:, ::-1].ravel()
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_ANGLES = np.packbits(_BITS[:, -np.arange(8) % 8], axis=1).ravel()


def mirrored(codes: np.ndarray) -> np.ndarray:
    """The codes that the same keypoints have in a mirror. A byte is a cell, and a bit an angle."""
    return _ANGLES[codes.take(_CELLS, axis=-1)]
