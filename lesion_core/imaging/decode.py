"""Decode image files as a viewer shows them, or refuse them with the cause."""

import io
import re
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import (
    BmpImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ExifTags import Base

from lesion_core.errors import UnreadableImage
from lesion_core.imaging import colour, depth, jpeg

MAX_PIXELS = 100_000_000
MIN_SIDE = 16
MAX_ASPECT = 4

# Pillow holds four full-size copies of a WebP file, so the same memory buys fewer pixels.
_MAX_WEBP_PIXELS = 36_000_000
_BAND_PIXELS = 2_000_000
_MOST_WORKING_BYTES = 1 << 30
_HUGE_PIXELS = 16_000_000
_huge = threading.Lock()

# The plug-ins are called directly: Image.open would try dozens of other parsers, and applies a
# process-wide size limit of its own.
_READERS = (
    (re.compile(rb"\xff\xd8\xff"), JpegImagePlugin.JpegImageFile),
    (re.compile(rb"\x89PNG\r\n\x1a\n"), PngImagePlugin.PngImageFile),
    (re.compile(rb"II[*+]\x00|MM\x00[*+]"), depth.TiffFile),
    (re.compile(rb"BM"), BmpImagePlugin.BmpImageFile),
    (re.compile(rb"RIFF.{4}WEBP", re.DOTALL), WebPImagePlugin.WebPImageFile),
)

# malloc keeps smaller blocks for the thread that freed them, so each thread would hoard memory.
Image.core.set_block_size(64 << 20)
# Odd metadata is harmless here. A filter for each call would not be safe across threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class Picture(NamedTuple):
    """The decoded, possibly reduced pixels, and the size of the full picture."""

    pixels: np.ndarray
    height: int
    width: int


def decode(data: bytes, *, size: int | None = None) -> Picture:
    """Decode a JPEG, PNG, TIFF, BMP or WebP file to the picture that a viewer shows.

    Parameters
    ----------
    data
        The file's bytes.
    size
        If given, the picture is reduced until its shorter side is at most `size` and its longer
        side at most `4 * size`. It is never enlarged.

    Returns
    -------
    Picture
        Upright, C-contiguous sRGB uint8 pixels, and the full picture's height and width.

    Raises
    ------
    UnreadableImage
        If the file is damaged, too small or too large, or its bit depth cannot be told.

    Examples
    --------
    >>> from lesion_core.imaging.synthetic import draw
    >>> data = simplejpeg.encode_jpeg(draw(0, seed=1)[0])
    >>> picture = decode(data, size=75)
    >>> picture.pixels.shape, picture.height, picture.width
    ((75, 100, 3), 225, 300)
    """
    with _refusing(), _lock_if_huge(image := _open_header(data)):
        if min(image.size) < MIN_SIDE:
            raise UnreadableImage(
                f"too small: {image.width}x{image.height} pixels, and a side needs {MIN_SIDE}"
            )
        transform = colour.to_srgb(image)
        keep_inks = transform is not None and image.mode == "CMYK"
        if image.format == "JPEG":
            width, height = image.size
            pixels = _jpeg(data, image, _fit(height, width, size), keep_inks)
        else:
            loaded = depth.rescaled(data, image) or image
            loaded.load()
            width, height = loaded.size
            pixels = _flatten(loaded, _fit(height, width, size), keep_inks)
        orientation = _orientation(image)
    if pixels.shape[:2] != (shape := _fit(height, width, size)):
        pixels = cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA)
    if transform is not None:
        pixels = colour.convert(pixels, transform)
    pixels = _upright(pixels, orientation)
    if orientation >= 5:
        height, width = width, height
    return Picture(np.require(pixels, requirements=["C", "W"]), height, width)


def is_converted(data: bytes) -> bool:
    """Whether `decode` converts a file to sRGB, or rescales or refuses it for its bit depth."""
    # False if it cannot be opened. Only the header is read, unless samples have more than 8 bits.
    with suppress(UnreadableImage), _refusing():
        image = _open_header(data)
        if colour.to_srgb(image) is not None:
            return True
        if depth.is_deep(data, image):
            try:
                with _lock_if_huge(image):
                    return depth.rescaled(data, image) is not None
            except UnreadableImage:
                return True
    return False


def decode_mask(data: bytes) -> np.ndarray:
    """Decode a mask to upright bool (height, width), whether the lesion is 1, 255 or 65535."""
    # Its values are labels, so no colour profile or bit depth is applied.
    with _refusing():
        image = _open_header(data)
        if isinstance(image, depth.TiffFile) and image.packed_bits:
            # Scaling could round a label away, so only what Pillow itself unpacks is read.
            image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
        if image.format == "JPEG":
            values = _jpeg(data, image, (image.height, image.width))[..., 1]
        elif len(image.getbands()) == 1 and image.mode != "P":
            values = np.asarray(image)
        else:
            values = np.empty((image.height, image.width), np.uint8)
            for top, band in _bands(image, 1):
                values[top : top + band.height] = _over(band, "black").max(axis=2)
        orientation = _orientation(image)
    return np.ascontiguousarray(_upright(values > values.max() / 2, orientation))


@contextmanager
def _refusing() -> Iterator[None]:
    """Turn the many ways in which decoders fail on bad bytes into one error."""
    try:
        yield
    except (UnreadableImage, MemoryError):
        # A lack of memory says nothing about the file, so it must not be recorded against it.
        raise
    except Exception as error:
        # Some decoders report a lack of memory as bad data. This raises MemoryError if it was one.
        np.empty(_MOST_WORKING_BYTES, np.uint8)
        raise UnreadableImage(f"truncated or damaged: {error}") from error


def _lock_if_huge(image: Image.Image) -> AbstractContextManager[object]:
    """Decode huge pictures one at a time, so that memory does not grow with the threads."""
    # A baseline JPEG is reduced as it is read, so it is never huge in memory.
    streams = image.format == "JPEG" and not image.info.get("progressive")
    return nullcontext() if streams or image.width * image.height <= _HUGE_PIXELS else _huge


def _open_header(data: bytes) -> ImageFile.ImageFile:
    if not data:
        raise UnreadableImage("empty file")
    reader = next((reader for magic, reader in _READERS if magic.match(data)), None)
    if reader is None:
        raise UnreadableImage("not an image: expected JPEG, PNG, TIFF, BMP or WebP")
    image = reader(io.BytesIO(data))
    limit = _MAX_WEBP_PIXELS if image.format == "WEBP" else MAX_PIXELS
    if image.width * image.height > limit:
        raise UnreadableImage(
            f"too large: {image.width}x{image.height} pixels, and the limit for "
            f"{image.format} is {limit // 10**6} megapixels"
        )
    return image


def _fit(height: int, width: int, size: int | None) -> tuple[int, int]:
    if size is None:
        return height, width
    scale = min(1, size / min(height, width), MAX_ASPECT * size / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _jpeg(
    data: bytes, image: Image.Image, shape: tuple[int, int], keep_inks: bool = False
) -> np.ndarray:
    """Decode at the cheapest DCT scale that still covers `shape`."""
    # libjpeg-turbo has vector code for halves, quarters and eighths only.
    factor = next(
        f for f in (8, 4, 2, 1) if image.height >= f * shape[0] and image.width >= f * shape[1]
    )
    rows, columns = -(-image.height // factor), -(-image.width // factor)

    if image.info.get("progressive") and not jpeg.has_every_scan(data):
        raise ValueError("the progressive JPEG lacks its last scans")
    if image.mode != "CMYK":
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(data, min_height=rows, min_width=columns, strict=True)
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg.checked_copy(data)))
    image.draft(None, (image.width // factor, image.height // factor))
    return _flatten(image, shape, keep_inks)


def _bands(image: Image.Image, multiple: int) -> Iterator[tuple[int, Image.Image]]:
    """Yield bands of rows, so that no conversion needs a second copy of the whole picture."""
    rows = max(1, _BAND_PIXELS // (image.width * multiple)) * multiple
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _flatten(image: Image.Image, shape: tuple[int, int], keep_inks: bool) -> np.ndarray:
    """Convert any Pillow mode to RGB over white, reduced by an integer factor towards `shape`."""
    # Stopping at twice the target keeps a partial last block from shifting the picture.
    factor = max(1, min(image.height // shape[0], image.width // shape[1]) // 2)
    if keep_inks:  # CMYK stays CMYK, for its profile to convert
        return np.asarray(image.reduce(factor))
    white = depth.white_level(image)
    pixels = np.empty((-(-image.height // factor), -(-image.width // factor), 3), np.uint8)
    for top, band in _bands(image, factor):
        if white:
            grey = np.nan_to_num(np.asarray(band, np.float32)).clip(0, white) * (255 / white)
            band = Image.fromarray(grey.round().astype(np.uint8))
        rgb = _over(band, "white")
        if factor > 1:
            rgb = np.asarray(Image.fromarray(rgb).reduce(factor))
        pixels[top // factor : top // factor + len(rgb)] = rgb
    return pixels


def _over(image: Image.Image, background: str) -> np.ndarray:
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF as it loads it.
    if image.format == "TIFF":
        return 1
    try:
        orientation = image.getexif().get(Base.Orientation)
    except (OSError, SyntaxError, TypeError, ValueError, struct.error):
        # Viewers show a picture whose metadata is broken.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]
