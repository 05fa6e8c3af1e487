"""What an encoder sees: the whole image, a crop around the lesion, or the masked lesion."""

import cv2
import numpy as np

from lesion_core.imaging.contour import rasterize

_MARGINS = {"crop": 0.15, "masked": 0.0}
_SMALLEST = 0.2  # of the shorter side: enlarging less than this shows only blur


def view(
    image: np.ndarray, kind: str, size: tuple[int, int], contour: np.ndarray | None = None
) -> np.ndarray:
    """The view at `size` (rows, columns). `contour` is in fractions of the image's sides."""
    if contour is not None and kind != "whole":
        shape = np.array(image.shape[:2])
        low, high = contour.min(0) * shape, contour.max(0) * shape
        half = np.maximum((high - low) * (0.5 + _MARGINS[kind]), _SMALLEST * shape.min() / 2)
        low, high = np.clip([(low + high) / 2 - half, (low + high) / 2 + half], 0, shape).round()
        image = image[int(low[0]) : int(high[0]), int(low[1]) : int(high[1])]
        contour = (contour * shape - low) / (high - low)
    image = resize(image, size)
    if contour is not None and kind == "masked":
        image = cv2.bitwise_and(image, image, mask=rasterize(contour, size).view(np.uint8))
    return image


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Halve, then interpolate: close to area averaging, at a fraction of its cost."""
    while image.shape[0] >= 2 * size[0] and image.shape[1] >= 2 * size[1]:
        rows, columns = image.shape[0] // 2, image.shape[1] // 2
        even = image[: 2 * rows, : 2 * columns]
        image = cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def view_seed(content: str, variant: int) -> list[int]:
    return [int(content[:16], 16), variant]


def augment(image: np.ndarray, seed: int | list[int], shrink: float = 1) -> np.ndarray:
    """Rotate, resize, flip and crop at random. The same seed gives the same view.

    Rotation blurs, so pass an image `shrink` times as large as the result to keep it sharp.
    """
    random = np.random.default_rng(seed)
    rows, columns = image.shape[:2]
    if random.random() < 0.5:
        image = cv2.flip(image, 1)
    centre = ((columns - 1) / 2, (rows - 1) / 2)
    move = cv2.getRotationMatrix2D(centre, random.uniform(0, 360), random.uniform(0.9, 1.25))
    shift = random.uniform(-0.06, 0.06, (2, 1)) * [[columns], [rows]]
    move = move + np.pad(shift, ((0, 0), (2, 0)))
    size = round(columns / shrink), round(rows / shrink)
    return cv2.warpAffine(image, np.divide(move, shrink), size, borderMode=cv2.BORDER_REFLECT_101)


def recolour(image: np.ndarray, seed: list[int]) -> np.ndarray:
    """Change brightness, contrast, saturation and white balance a little, as cameras differ."""
    random = np.random.default_rng([*seed, 1])
    brightness, contrast, saturation = random.uniform(0.85, 1.15, 3)
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    mix *= brightness * contrast * random.uniform(0.96, 1.04, (3, 1))
    return cv2.transform(image, np.column_stack([mix, np.full(3, 150 * (1 - contrast))]))


def flipped(images: np.ndarray, which: int) -> np.ndarray:
    """Return a batch unchanged (0), rotated by 180° (1), mirrored (2) or upside down (3)."""
    axes = ((), (1, 2), (2,), (1,))[which]
    return np.ascontiguousarray(np.flip(images, axes)) if axes else images
