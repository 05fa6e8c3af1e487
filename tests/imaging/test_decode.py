import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from lesion_core.errors import UnreadableImage
from lesion_core.imaging.decode import decode, decode_mask
from lesion_core.imaging.synthetic import draw

PHOTO, MASK = draw(1, 0, shape=(96, 144))
FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def encode(image, format, **options):
    buffer = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer, format, **options)
    return buffer.getvalue()


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).mean()


def sampled_3x1():
    """A JPEG whose chroma subsampling has no name: one flat grey row of 24x8 blocks."""
    data = encode(np.full((64, 32, 3), 128, np.uint8), "JPEG", subsampling=0)
    frame, scan = data.index(b"\xff\xc0"), data.index(b"\xff\xda") + 14
    header = bytearray(data[:scan])
    header[frame + 7 : frame + 9] = (96).to_bytes(2)
    header[frame + 11] = 0x31
    bits = ("001010" * 3 + "0000" * 2) * 32
    return bytes(header) + int(bits, 2).to_bytes(len(bits) // 8) + b"\xff\xd9"


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_picture(format):
    pixels, height, width = decode(encode(PHOTO, format))
    assert (height, width) == (96, 144)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    assert distance(pixels, PHOTO) < 4


@seeded
@given(st.integers(16, 400), st.integers(16, 400), st.integers(8, 200), st.sampled_from(FORMATS))
def test_size_is_a_cap_and_keeps_the_aspect(height, width, size, format):
    picture = decode(encode(np.full((height, width, 3), 90, np.uint8), format), size=size)
    scale = min(1, size / min(height, width), 4 * size / max(height, width))
    assert picture[1:] == (height, width)
    assert picture.pixels.shape[:2] == pytest.approx((height * scale, width * scale), abs=1)
    assert min(picture.pixels.shape[:2]) <= size and max(picture.pixels.shape[:2]) <= 4 * size
    assert np.ptp(picture.pixels) <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_large_picture_is_averaged_down(format):
    large = cv2.resize(PHOTO, (1923, 1282), interpolation=cv2.INTER_NEAREST)
    assert distance(decode(encode(large, format), size=96).pixels, PHOTO) < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(format, orientation):
    tagged = Image.fromarray(PHOTO)
    tagged.getexif()[0x0112] = orientation
    data = encode(PHOTO, format, exif=tagged.getexif())
    expected = np.asarray(ImageOps.exif_transpose(tagged))
    picture = decode(data)
    assert picture[1:] == expected.shape[:2]
    assert picture.pixels.flags.c_contiguous
    assert distance(picture.pixels, expected) < 4


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("L", "JPEG"), ("L", "PNG"), ("P", "PNG"), ("1", "BMP")],
)
def test_colour_modes(mode, format):
    image = Image.fromarray(PHOTO).convert(mode)
    assert distance(decode(encode(image, format)).pixels, np.asarray(image.convert("RGB"))) < 4


def test_transparency_shows_white():
    pixels = decode(encode(np.dstack([PHOTO, MASK * np.uint8(255)]), "PNG")).pixels
    assert (pixels[~MASK] == 255).all() and (pixels[MASK] == PHOTO[MASK]).all()


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [[1], [0, 1, 2]])
def test_sixteen_bits(suffix, channels):
    data = cv2.imencode(suffix, PHOTO[..., channels[::-1]].astype(np.uint16) * 257)[1].tobytes()
    assert (decode(data).pixels == PHOTO[..., channels]).all()


def test_harmless_jpeg_oddities():
    data = encode(PHOTO, "JPEG")
    table = data.index(b"\xff\xdb")
    for odd in (
        data + b"trailing \xff\xd8 bytes",
        data[:table] + b"\x00\x01\x02" + data[table:],
        data[:-2] + b"\x00" * 40 + data[-2:],
        data[:-2],
        data.replace(b"JFIF\x00\x01", b"JFIF\x00\x07"),
        encode(PHOTO, "JPEG", exif=b"Exif\x00\x00nonsense"),
        encode(PHOTO, "JPEG", progressive=True),
        encode(PHOTO, "MPO", save_all=True, append_images=[Image.new("RGB", (32, 32))]),
    ):
        assert distance(decode(odd).pixels, decode(data).pixels) < 0.5


def test_odd_subsampling_decodes_only_when_whole():
    data = sampled_3x1()
    assert distance(decode(data).pixels, np.full((64, 96, 3), 128)) == 0
    with pytest.raises(UnreadableImage, match="truncated"):
        decode(data[:-50] + b"\xff\xd9")


@seeded
@given(st.sampled_from(FORMATS), st.floats(0.05, 0.95), st.sampled_from([b"", b"\xff\xd9"]))
def test_truncation_is_refused(format, share, ending):
    data = encode(PHOTO, format)
    with pytest.raises(UnreadableImage, match="truncated"):
        decode(data[: int(len(data) * share)] + ending, size=32)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_harmless_oddity_does_not_hide_truncation(mode):
    data = encode(Image.fromarray(PHOTO).convert(mode), "JPEG")
    table = data.index(b"\xff\xdb")
    with pytest.raises(UnreadableImage, match="truncated"):
        decode(data[:table] + b"\x00\x01" + data[table:-400] + b"\xff\xd9")


def test_a_progressive_jpeg_cut_between_scans_is_refused():
    data = encode(PHOTO, "JPEG", progressive=True)
    for ending in (b"", b"\xff\xd9"):
        with pytest.raises(UnreadableImage, match="truncated"):
            decode(data[: data.rindex(b"\xff\xc4")] + ending)


@seeded
@given(st.sampled_from(FORMATS), st.integers(0, 300), st.integers(0, 255))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_header_decodes_or_is_refused(format, position, value):
    data = bytearray(encode(PHOTO, format))
    data[position] = value
    try:
        assert decode(bytes(data), size=32).pixels.shape[2] == 3
    except UnreadableImage as error:
        assert str(error)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encode(PHOTO, "GIF"), "not an image"),
        (encode(PHOTO[:15], "PNG"), "too small"),
    ],
    ids=["empty", "html", "gif", "tiny"],
)
def test_refusals_name_the_cause(data, cause):
    with pytest.raises(UnreadableImage, match=cause):
        decode(data)


def test_the_header_alone_refuses_a_huge_picture():
    data = bytearray(encode(PHOTO, "PNG"))
    data[16:24] = struct.pack(">II", 10_001, 10_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImage, match="too large: 10001x10000"):
        decode(bytes(data))


@pytest.mark.parametrize(
    "stored",
    [
        MASK,
        MASK.astype(np.uint8),
        MASK * np.uint8(255),
        MASK * np.uint16(65535),
        MASK[..., None] * np.array([200, 0, 0], np.uint8),
        MASK[..., None] * np.full(4, 255, np.uint8),
    ],
)
def test_masks_in_any_encoding(stored):
    mask = decode_mask(encode(stored, "PNG"))
    assert mask.dtype == bool and (mask == MASK).all()


def test_an_empty_mask_stays_empty():
    assert not decode_mask(encode(np.zeros((20, 20), np.uint8), "PNG")).any()


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_download_that_left_zeros_is_refused(ending):
    data = encode(PHOTO, "JPEG")
    with pytest.raises(UnreadableImage, match="truncated"):
        decode(data[: len(data) // 2] + bytes(20 * len(data)) + ending)
