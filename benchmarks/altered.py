"""Altered copies of real pictures, and overlays that different lesions share."""

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

Random = np.random.Generator
_FILLS = ("black", "black", "white", (114, 114, 114))


def flipped(picture: Image.Image, random: Random) -> Image.Image:
    return (ImageOps.mirror, ImageOps.flip)[random.integers(2)](picture)


def turned(picture: Image.Image, random: Random) -> Image.Image:
    """By any angle. The corners are filled or mirrored, and the canvas may grow."""
    angle, kind = random.uniform(0, 360), random.integers(3)
    if kind < 2:
        fill = _FILLS[random.integers(4)]
        return picture.rotate(angle, Image.Resampling.BILINEAR, bool(kind), fillcolor=fill)
    move = cv2.getRotationMatrix2D(tuple(np.divide(picture.size, 2)), angle, 1)
    pixels = cv2.warpAffine(np.asarray(picture), move, picture.size, borderMode=cv2.BORDER_REFLECT)
    return Image.fromarray(pixels)


def cropped(picture: Image.Image, random: Random) -> Image.Image:
    """To half the area, anywhere."""
    size = np.multiply(picture.size, 0.5**0.5)
    corner = random.uniform(0, np.subtract(picture.size, size))
    return picture.crop((*corner, *(corner + size)))


def letterboxed(picture: Image.Image, random: Random) -> Image.Image:
    size = ((640, 640), (416, 416), (640, 360))[random.integers(3)]
    return ImageOps.pad(picture, size, color=_FILLS[random.integers(4)])


def recoloured(picture: Image.Image, random: Random) -> Image.Image:
    hue, *others = picture.convert("HSV").split()
    shift = int(random.integers(-20, 21))
    picture = Image.merge("HSV", (hue.point(lambda h: (h + shift) % 256), *others)).convert("RGB")
    for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        picture = change(picture).enhance(random.uniform(0.7, 1.3))
    return picture


def shrunk(picture: Image.Image, random: Random) -> Image.Image:
    """To between 128 and 300 pixels. One in three is squeezed into a square."""
    side = int(random.integers(128, 301))
    return (
        picture.resize((side, side))
        if random.random() < 1 / 3
        else ImageOps.contain(picture, (side, side))
    )


def mixed(picture: Image.Image, random: Random) -> Image.Image:
    """Three of the other changes at once."""
    for index in sorted(random.choice(len(COPIES) - 1, 3, replace=False)):
        picture = COPIES[index](picture, random)
    return picture


COPIES = (flipped, cropped, recoloured, turned, letterboxed, shrunk, mixed)


def photographed_again(picture: Image.Image, random: Random) -> Image.Image:
    """A stand-in for another visit: another pose, stretched skin, other light, blur and hair."""
    pixels, size = np.asarray(picture), picture.size

    def smooth(knots: int, channels: int) -> np.ndarray:
        coarse = random.standard_normal((knots, knots, channels), np.float32)
        return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)

    move = cv2.getRotationMatrix2D(
        tuple(np.divide(size, 2)), random.uniform(0, 360), random.uniform(0.55, 1.05)
    )
    move[:, 2] += random.normal(0, 0.05, 2) * size
    places = cv2.transform(np.dstack(np.indices(size[::-1], np.float32)[::-1]), move) + 0.01 * size[
        0
    ] * smooth(5, 2)
    pixels = cv2.remap(pixels, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    pixels = cv2.GaussianBlur(pixels, (0, 0), random.uniform(0.3, 2.5))
    pixels = (
        (pixels * (1 + 0.05 * smooth(3, 3) + 0.012 * smooth(70, 2)[..., :1]))
        .clip(0, 255)
        .astype(np.uint8)
    )
    for _ in range(random.integers(8)):
        root, bend, tip = random.uniform(-0.2, 1.2, (3, 2)) * size
        along = np.linspace(0, 1, 24)[:, None]
        curve = (1 - along) ** 2 * root + 2 * along * (1 - along) * bend + along**2 * tip
        cv2.polylines(pixels, [curve.astype(np.int32)], False, (60, 40, 30), 2, cv2.LINE_AA)
    return recoloured(Image.fromarray(pixels), random)


def ring(picture: Image.Image) -> Image.Image:
    """A dermatoscope's black ring, 1% off the centre."""
    width, height = picture.size
    rows, columns = np.indices((height, width))
    beyond = np.hypot(rows - 0.51 * height, columns - 0.51 * width) - 0.48 * min(picture.size)
    return Image.fromarray(
        (np.asarray(picture) * (0.5 - beyond / 4).clip(0, 1)[..., None]).astype(np.uint8)
    )


def ruler(picture: Image.Image) -> Image.Image:
    pixels, (width, height) = np.array(picture), picture.size
    for tick in range(41):
        x, y = int(width * (0.1 + tick / 50)), int(0.9 * height)
        cv2.line(pixels, (x, y), (x, y - height // (25 if tick % 5 else 10)), (10, 10, 10), 2)
        if tick % 10 == 0:
            cv2.putText(
                pixels, str(tick // 2), (x - 8, y - height // 8), 0, width / 900, (10, 10, 10), 2
            )
    return Image.fromarray(pixels)


def caption(picture: Image.Image) -> Image.Image:
    pixels, (width, height) = np.array(picture), picture.size
    pixels[: height // 7] = 0
    cv2.putText(
        pixels,
        "SKIN CLINIC 20x polarised",
        (width // 30, height // 10),
        0,
        width / 520,
        (255,) * 3,
        2,
    )
    cv2.putText(
        pixels,
        "Not for diagnosis",
        (width // 3, height * 19 // 20),
        0,
        width / 600,
        (255, 255, 0),
        2,
    )
    return Image.fromarray(pixels)


OVERLAYS = (ring, ruler, caption)
