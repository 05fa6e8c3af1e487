"""Find the true bit depth of files with more than 8 bits to a sample.

Cameras write 10, 12 or 14 bits into the low end of 16, where they look nearly black.
"""

import struct

import cv2
import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from lesion_core.errors import UnreadableImage

_FULL = 65535
_SENSOR_BITS = (10, 12, 14)
# Data that stays within the deepest sensor's range is suspected of not filling 16 bits.
_DIM = 2 ** max(_SENSOR_BITS) - 1
_MAX_SAMPLE_VALUE, _S_MAX_SAMPLE_VALUE = 281, 341
_GREY_AND_RGB = (1, 2)  # TIFF's photometric interpretations
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # offsets in the file


class TiffFile(TiffImagePlugin.TiffImageFile):
    """A TIFF whose header also opens if it packs 10, 12 or 14 bits. `rescaled` reads those."""

    packed_bits: int | None = None

    def _setup(self) -> None:
        bits = self.tag_v2.get(BITSPERSAMPLE, (1,))
        photometric = self.tag_v2.get(PHOTOMETRIC_INTERPRETATION)
        if bits[0] not in _SENSOR_BITS or photometric not in _GREY_AND_RGB:
            return super()._setup()
        self.packed_bits = bits[0]
        self.tag_v2[BITSPERSAMPLE] = (16,) * len(bits)
        super()._setup()
        self.tag_v2[BITSPERSAMPLE] = bits


def is_deep(data: bytes, image: Image.Image) -> bool:
    """Whether the file `data`, opened as `image`, is grey or RGB of more than 8 bits."""
    if isinstance(image, TiffFile):
        return image.mode != "CMYK" and image.tag_v2.get(BITSPERSAMPLE, (1,))[0] > 8
    return image.format == "PNG" and data[_PNG_DEPTH] == 16


def white_level(image: Image.Image) -> float | None:
    """The value for white that the mode of `image` implies, or None in a mode of 8 bits."""
    if image.mode.startswith("I;16"):
        return _FULL
    if image.mode not in ("I", "F"):
        return None
    # These modes state no range, so take the smallest usual one that holds the data.
    peak = float(np.max(image.getextrema()))
    return next((level for level in (1, 255, _FULL) if peak <= level), 2**31 - 1)


def rescaled(data: bytes, image: Image.Image) -> Image.Image | None:
    """Scale the file `data`, opened as `image`, to 8 bits if it has fewer than its mode implies.

    Returns None if `image` is right as it is. Raises `UnreadableImage` if the data fills only the
    low bits, and nothing tells how many.
    """
    if not is_deep(data, image):
        return None
    if isinstance(image, TiffFile) and image.packed_bits:
        # OpenCV shifts these to the top of 16 bits.
        return _to_8_bits(_read_16_bits(data), 2**16 - 2 ** (16 - image.packed_bits))

    stated = _stated_white(data, image)
    samples = _dim_samples(data, image, max(_DIM, stated or 0))
    if samples is None:
        return None
    colours = samples[..., :3]
    peak = int(colours.max())
    if stated and peak <= stated:
        scaled_up = image.format == "PNG" and _is_scaled_up(colours, stated)
        return None if scaled_up else _to_8_bits(samples, stated)
    # Data above its stated depth was scaled up, as was 8-bit data that moves in whole steps.
    if stated or not (colours % 257).any() or not (colours % 256).any():
        return None
    # Highlights that clip at a sensor's limit give its depth away.
    if peak in (2**bits - 1 for bits in (8, *_SENSOR_BITS)):
        return _to_8_bits(samples, peak)
    raise UnreadableImage(
        f"unknown bit depth: the brightest value is {peak} of {_FULL}, so the picture would be "
        "nearly black. Scale it to the full range, or state its depth (sBIT in a PNG, "
        "MaxSampleValue in a TIFF)"
    )


def _stated_white(data: bytes, image: Image.Image) -> int | None:
    """The largest value at the depth that the file states, if that is from 8 to 15 bits."""
    if isinstance(image, TiffFile):
        # Some writers record the brightest pixel here, which is not a depth.
        tags = (image.tag_v2.get(tag, 0) for tag in (_MAX_SAMPLE_VALUE, _S_MAX_SAMPLE_VALUE))
        stated = [value for tag in tags for value in np.ravel(tag)[:1]]
    else:
        channels = 3 if data[_PNG_COLOUR_TYPE] & 2 else 1
        stated = [2 ** max(_significant_bits(data)[:channels], default=0) - 1]
    return next((2**bits - 1 for bits in range(8, 16) if 2**bits - 1 in stated), None)


def _significant_bits(png: bytes) -> bytes:
    """The sBIT chunk, which Pillow skips: a depth for each channel."""
    position = 8
    while position + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, position)
        if kind == b"sBIT":
            return png[position + 8 : position + 8 + length]
        if kind == b"IDAT":
            break
        position += length + 12
    return b""


def _dim_samples(data: bytes, image: Image.Image, limit: int) -> np.ndarray | None:
    """The samples as uint16 (height, width, channels), unless a colour exceeds `limit`."""
    image.load()
    # One row is enough to rule out most pictures, without copying the whole.
    middle = image.crop((0, image.height // 2, image.width, image.height // 2 + 1))
    if _exceeds(middle, limit) or _exceeds(image, limit):
        return None
    if level := white_level(image):
        grey = np.nan_to_num(np.asarray(image)).clip(0)
        return grey.astype(np.uint16)[..., None] if level == _FULL else None
    samples = _read_16_bits(data)
    if not np.array_equal(samples[..., 0] >> 8, np.asarray(image.getchannel(0))):
        raise UnreadableImage(
            "unknown bit depth: the picture would be nearly black, and its low bits cannot be "
            "read in this layout. Save it with its channels interleaved, or with 8 bits"
        )
    return samples if image.has_transparency_data else samples[..., :3]


def _exceeds(image: Image.Image, limit: int) -> bool:
    if len(image.getbands()) == 1:
        return bool((np.asarray(image) > limit).any())
    # Pillow keeps only the high byte of a colour.
    peaks = dict(zip(image.getbands(), np.array(image.getextrema())[:, 1], strict=True))
    return any(peak > limit >> 8 for band, peak in peaks.items() if band != "A")


def _read_16_bits(data: bytes) -> np.ndarray:
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None or samples.dtype != np.uint16:
        raise ValueError("its samples cannot be read")
    if samples.ndim == 2:
        return samples[..., None]
    order = cv2.COLOR_BGR2RGB if samples.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    return cv2.cvtColor(samples, order, dst=samples)


def _is_scaled_up(colours: np.ndarray, stated: int) -> bool:
    """Whether a dim PNG follows the standard, which stretches samples over all 16 bits."""
    # Its spare low bits then hold only zeros, or the rounding of the stretch.
    step = (_FULL + 1) // (stated + 1)
    # 8-bit data that was shifted to the stated depth has empty low bits too.
    if np.gcd.reduce(colours, axis=None) == (stated + 1) // 256:
        return False
    return bool((colours % step <= np.ceil(colours * np.float32(step / _FULL))).all())


def _to_8_bits(samples: np.ndarray, white: int) -> Image.Image:
    pixels = cv2.convertScaleAbs(samples, alpha=255 / white)
    # Alpha may fill 16 bits though the colours do not.
    if samples.shape[2] == 4 and samples[..., 3].max() > white:
        pixels[..., 3] = samples[..., 3] >> 8
    return Image.fromarray(pixels.squeeze())
