import io
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from lesion_core.imaging.decode import decode, decode_mask, is_converted
from lesion_core.imaging.synthetic import draw

PHOTO, MASK = draw(1, 0, shape=(96, 144))
GREY = PHOTO[..., 1]
FORMATS = ["JPEG", "PNG", "TIFF", "WEBP"]
D50, D65 = (0.3457, 0.3585), (0.3127, 0.3290)
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


def from_srgb(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def to_srgb(light):
    light = light.clip(0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def xyz(x, y):
    return np.array([x / y, 1, (1 - x - y) / y])


def matrix(primaries, white):
    """From linear RGB to the XYZ under D50 that profiles connect through."""
    columns = np.column_stack([xyz(*primary) for primary in primaries])
    columns = columns * np.linalg.solve(columns, xyz(*white))
    gains = np.diag((BRADFORD @ xyz(*D50)) / (BRADFORD @ xyz(*white)))
    return np.linalg.solve(BRADFORD, gains @ BRADFORD @ columns)


SRGB = matrix([(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)], D65)
SPACES = {
    "Adobe RGB": (
        matrix([(0.64, 0.33), (0.21, 0.71), (0.15, 0.06)], D65),
        lambda v: v ** (563 / 256),
    ),
    "Display P3": (matrix([(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)], D65), from_srgb),
    "ProPhoto": (
        matrix([(0.7347, 0.2653), (0.1596, 0.8404), (0.0366, 0.0001)], D50),
        lambda v: v**1.8,
    ),
    "sRGB, linear": (SRGB, lambda v: v),
}


def fixed(values):
    return np.round(65536 * np.ravel(values)).astype(">i4").tobytes()


def curve(function, points=1024):
    table = np.round(65535 * function(np.linspace(0, 1, points))).astype(">u2")
    return struct.pack(">4s4xI", b"curv", points) + table.tobytes()


def profile(name, kind, tags):
    text = name.encode() + b"\0"
    tags = tags | {
        b"desc": struct.pack(">4s4xI", b"desc", len(text)) + text + bytes(78),
        b"wtpt": b"XYZ \0\0\0\0" + fixed(xyz(*D50)),
    }
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for signature, tag in tags.items():
        table += struct.pack(">4sII", signature, start + len(body), len(tag))
        body += tag + bytes(-len(tag) % 4)
    fields = start + len(body), 2, kind, b"acsp", fixed(xyz(*D50)), len(tags)
    return struct.pack(">I4xB3x12s12x4s28x12s48xI", *fields) + table + body


def rgb_profile(name, to_xyz, function, points=1024):
    tags = {}
    for channel, column in zip((b"r", b"g", b"b"), to_xyz.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + fixed(column)
        tags[channel + b"TRC"] = curve(function, points)
    return profile(name, b"mntrRGB XYZ ", tags)


def grey_profile(function):
    return profile("Grey", b"mntrGRAYXYZ ", {b"kTRC": curve(function)})


def printed(inks):
    """The linear sRGB of a press. It is linear in the inks, so a table of corners is exact."""
    return 1 - inks @ np.array([[0.5, 0.1, 0], [0.1, 0.4, 0.1], [0, 0.1, 0.5], [0.4, 0.4, 0.4]])


def cmyk_profile():
    corners = printed(np.array(list(itertools.product((0, 1), repeat=4)))) @ SRGB.T
    ramp = struct.pack(">2H", 0, 65535)
    table = struct.pack(">4s4x3Bx", b"mft2", 4, 3, 2) + fixed(np.eye(3)) + struct.pack(">2H", 2, 2)
    table += 4 * ramp + np.round(32768 * corners).astype(">u2").tobytes() + 3 * ramp
    return profile("Press", b"prtrCMYKXYZ ", {b"A2B0": table})


ADOBE = rgb_profile("Adobe RGB", *SPACES["Adobe RGB"])


def encode(image, format, **options):
    buffer = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer, format, **options)
    return buffer.getvalue()


def shown(stored, space):
    to_xyz, function = SPACES[space]
    return to_srgb(function(stored / 255) @ np.linalg.solve(SRGB, to_xyz).T)


def assert_converted(data, expected, plain, size=None):
    pixels = decode(data, size=size).pixels
    assert pixels.flags.c_contiguous and pixels.flags.writeable
    assert np.abs(pixels - expected).mean() < 0.6 and np.abs(plain - expected).mean() > 3
    assert is_converted(data)


def assert_as_stored(data, plain):
    assert np.array_equal(decode(data).pixels, decode(plain).pixels)
    assert not is_converted(data) and not is_converted(plain)


@pytest.mark.parametrize("size", [None, 20])
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("format", FORMATS)
def test_a_profile_is_converted_to_srgb(format, space, size):
    plain = decode(encode(PHOTO, format), size=size).pixels
    data = encode(PHOTO, format, icc_profile=rgb_profile(space, *SPACES[space]))
    assert_converted(data, shown(plain, space), plain, size)


def test_a_palette_is_converted():
    image = Image.fromarray(PHOTO).quantize()
    plain = np.asarray(image.convert("RGB"))
    assert_converted(encode(image, "PNG", icc_profile=ADOBE), shown(plain, "Adobe RGB"), plain)


def test_transparency_stays_white():
    data = encode(np.dstack([PHOTO, MASK * np.uint8(255)]), "PNG", icc_profile=ADOBE)
    pixels = decode(data).pixels
    assert (pixels[~MASK] == 255).all()
    assert np.abs(pixels - shown(PHOTO, "Adobe RGB"))[MASK].mean() < 0.6


@pytest.mark.parametrize(
    ("stored", "format"),
    [(GREY, "JPEG"), (GREY, "PNG"), (GREY, "TIFF"), (GREY * np.uint16(257), "PNG")],
)
def test_a_grey_profile(stored, format):
    plain = decode(encode(stored, format)).pixels
    data = encode(stored, format, icc_profile=grey_profile(lambda v: v**1.8))
    assert_converted(data, to_srgb((plain / 255) ** 1.8), plain)


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_cmyk_profile(format, size):
    inks = (30, 110, 160, 60)
    image = Image.new("CMYK", (144, 96), inks)
    plain = decode(encode(image, format), size=size).pixels
    data = encode(image, format, icc_profile=cmyk_profile())
    assert np.abs(decode(data, size=size).pixels - to_srgb(printed(np.divide(inks, 255)))).max() < 2
    assert np.abs(plain - to_srgb(printed(np.divide(inks, 255)))).mean() > 10
    assert is_converted(data)


def camera_jpeg(index, colour_space, **options):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ColorSpace: colour_space,
        ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: index},
    }
    return encode(PHOTO, "JPEG", exif=exif, **options)


def test_adobe_rgb_that_only_exif_states():
    plain = encode(PHOTO, "JPEG")
    pixels = decode(plain).pixels
    assert_converted(camera_jpeg("R03", 0xFFFF), shown(pixels, "Adobe RGB"), pixels)
    assert_as_stored(camera_jpeg("R98", 1), plain)
    assert_as_stored(camera_jpeg("R98", 0xFFFF), plain)
    assert_as_stored(camera_jpeg("R03", 1), plain)
    assert_as_stored(camera_jpeg("R03", 0xFFFF, icc_profile=SRGB_VARIANTS["version 4"]), plain)
    assert_as_stored(encode(PHOTO, "JPEG", exif=b"Exif\0\0R03 nonsense"), plain)


SRGB_VARIANTS = {
    "version 4": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
    "version 2": rgb_profile("sRGB IEC61966-2.1", SRGB, from_srgb),
    "compact": rgb_profile("c2", SRGB.round(4), from_srgb, points=26),
    "plain gamma": rgb_profile("Camera sRGB", SRGB, lambda v: v**2.2),
    "lifted black": rgb_profile(
        "sRGB IEC61966-2-1 no black scaling", SRGB, lambda v: 0.0125 + 0.9875 * from_srgb(v)
    ),
}
UNUSABLE = {
    "nonsense": b"no profile" * 40,
    "cut": ADOBE[:200],
    "no curve": ADOBE.replace(b"gTRC", b"none"),
    "odd space": ADOBE.replace(b"mntrRGB ", b"mntr\xff\xfe\xfd\xfc"),
    "grey": grey_profile(lambda v: v),
    "CMYK": cmyk_profile(),
}


@pytest.mark.parametrize("name", SRGB_VARIANTS | UNUSABLE)
@pytest.mark.parametrize("format", FORMATS)
def test_srgb_and_unusable_profiles_change_nothing(format, name):
    data = encode(PHOTO, format, icc_profile=(SRGB_VARIANTS | UNUSABLE)[name])
    assert_as_stored(data, encode(PHOTO, format))


def test_grey_with_the_curve_of_srgb_changes_nothing():
    assert_as_stored(encode(GREY, "PNG", icc_profile=grey_profile(from_srgb)), encode(GREY, "PNG"))


def test_a_damaged_profile_never_refuses_the_picture():
    random = np.random.default_rng(0)
    for _ in range(100):
        damaged = bytearray(ADOBE)
        damaged[random.integers(300)] = random.integers(256)
        data = encode(PHOTO[:16, :16], "PNG", icc_profile=bytes(damaged))
        assert decode(data).pixels.shape == (16, 16, 3)


def test_a_mask_ignores_its_profile():
    inverting = grey_profile(lambda v: 1 - v)
    assert (decode_mask(encode(MASK * np.uint8(255), "PNG", icc_profile=inverting)) == MASK).all()


def test_threads_share_a_transform():
    files = [encode(np.roll(PHOTO, n, axis=2), "PNG", icc_profile=ADOBE) for n in range(3)] * 20
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(decode, files))
    for data, picture in zip(files, together, strict=True):
        assert np.array_equal(picture.pixels, decode(data).pixels)


def test_a_file_that_cannot_be_opened_is_not_converted():
    assert not any(map(is_converted, [b"", b"<html>", encode(PHOTO, "PNG")[:20]]))
