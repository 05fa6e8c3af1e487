import io
import struct
import zlib

import numpy as np
import pytest
import tifffile

from lesion_core.errors import UnreadableImage
from lesion_core.imaging.decode import decode, decode_mask, is_converted
from lesion_core.imaging.synthetic import draw

PHOTO, MASK = draw(1, 0, shape=(48, 72))
# Light from 0 to 1 that uses every bit of any depth, and clips nowhere.
LIGHT = (PHOTO.clip(1, 250) + np.random.default_rng(0).uniform(-0.4, 0.4, PHOTO.shape)) / 255
each_depth = pytest.mark.parametrize("bits", [10, 12, 14])
grey_and_rgb = pytest.mark.parametrize("light", [LIGHT[..., 1:2], LIGHT], ids=["grey", "RGB"])


def sensor(light, bits):
    return np.round(light * (2**bits - 1)).astype(np.uint16)


def png(samples, bits=None):
    height, width, channels = samples.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 16, colour_type)]
    chunks += [b"sBIT" + bytes([bits] * channels)] if bits else []
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def tiff(samples, bits=None, tags=(), **options):
    buffer = io.BytesIO()
    tags = [*tags, (281, "H", 1, 2**bits - 1)] if bits else tags
    photometric = "minisblack" if samples.shape[2] == 1 else "rgb"
    tifffile.imwrite(buffer, samples.squeeze(), photometric=photometric, extratags=tags, **options)
    return buffer.getvalue()


def packed_tiff(samples, bits):
    height, width, channels = samples.shape
    strip = np.packbits(samples[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: 1 if channels == 1 else 2}
    tags |= {273: 122, 277: channels, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


def assert_shows(data, light, converted):
    picture = decode(data)
    assert picture.pixels.shape == (*light.shape[:2], 3) == (*picture[1:], 3)
    assert np.abs(picture.pixels - 255 * light).max() < 1.2
    assert is_converted(data) == converted


@each_depth
@grey_and_rgb
@pytest.mark.parametrize("write", [png, tiff, packed_tiff])
def test_low_bits_are_scaled_by_the_stated_depth(write, light, bits):
    assert_shows(write(sensor(light, bits), bits), light, converted=True)


@each_depth
def test_eight_bits_shifted_to_the_stated_depth(bits):
    assert_shows(png(PHOTO.astype(np.uint16) << bits - 8, bits), PHOTO / 255, converted=True)


@each_depth
@grey_and_rgb
@pytest.mark.parametrize("exposure", [1, 0.2])
@pytest.mark.parametrize("method", ["stretch", "shift", "repeat"])
def test_a_standard_png_is_not_scaled_twice(method, exposure, light, bits):
    low = sensor(exposure * light, bits)
    samples = {
        "stretch": sensor(low / (2**bits - 1), 16),
        "shift": low << 16 - bits,
        "repeat": low << 16 - bits | low >> 2 * bits - 16,
    }[method]
    assert_shows(png(samples, bits), exposure * light, converted=False)


@each_depth
@grey_and_rgb
@pytest.mark.parametrize("write", [png, tiff])
@pytest.mark.parametrize("stated", [None, 16])
def test_low_bits_of_unknown_depth_are_refused(stated, write, light, bits):
    data = write(sensor(light, bits), stated)
    with pytest.raises(UnreadableImage, match=r"unknown bit depth.*nearly black"):
        decode(data)
    assert is_converted(data)


@each_depth
@grey_and_rgb
@pytest.mark.parametrize("write", [png, tiff])
def test_clipped_highlights_give_the_depth(write, light, bits):
    bright = (2 * light).clip(0, 1)
    assert_shows(write(sensor(bright, bits)), bright, converted=True)


@grey_and_rgb
@pytest.mark.parametrize("write", [png, tiff])
def test_full_range_data_is_taken_as_stored(write, light):
    assert_shows(write(sensor(light, 16)), light, converted=False)
    assert_shows(write(257 * sensor(light / 8, 8)), light / 8, converted=False)
    assert_shows(write(sensor(0 * light, 16)), 0 * light, converted=False)


@grey_and_rgb
@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_of_either_depth(light, opaque):
    data = png(np.dstack([sensor(light, 12), MASK * np.uint16(opaque)]), 12)
    assert_shows(data, np.where(MASK[..., None], light, 1), converted=True)


@grey_and_rgb
@pytest.mark.parametrize(
    "options", [{"byteorder": ">"}, {"compression": "zlib"}, {"tile": (16, 16)}], ids=str
)
def test_tiff_layouts(options, light):
    assert_shows(tiff(sensor(light, 12), 12, **options), light, converted=True)


@grey_and_rgb
def test_a_turned_tiff(light):
    data = tiff(sensor(light, 12), 12, tags=[(274, "H", 1, 6)])
    assert_shows(data, np.rot90(light, -1), converted=True)


def test_signed_samples():
    grey = LIGHT[..., 1:2]
    assert_shows(tiff(sensor(grey, 12).astype(np.int16), 12), grey, converted=True)


def test_the_brightest_pixel_is_no_depth():
    samples = sensor(LIGHT, 12)
    with pytest.raises(UnreadableImage, match="unknown bit depth"):
        decode(tiff(samples, tags=[(281, "H", 1, int(samples.max()))]))


@pytest.mark.parametrize("write", [png, tiff, packed_tiff])
def test_truncation_is_refused(write):
    data = write(sensor(LIGHT, 12), 12)
    with pytest.raises(UnreadableImage, match="truncated"):
        decode(data[: len(data) // 2])


@pytest.mark.parametrize("write", [png, tiff, packed_tiff])
def test_a_mask_may_use_the_low_bits(write):
    assert (decode_mask(write(MASK[..., None] * np.uint16(3), 12)) == MASK).all()
