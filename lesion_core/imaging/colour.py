"""Conversion from the colour space that a file states to sRGB, as in a colour-managed viewer."""

import io
import struct
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile

# Pillow's mode for the pixels that each of ICC's colour spaces describes.
_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# Copies of sRGB differ by rounding. Some that bear its name also simplify or lift its shadows.
_ROUNDING, _VARIANT = 3, 10


def to_srgb(image: ImageFile.ImageFile) -> ImageCms.ImageCmsTransform | None:
    """Find the thread-safe transform to sRGB for an opened file, from its header alone.

    None if the file states no colour space or sRGB, or its profile is broken or for other channels.
    """
    profile = image.info.get("icc_profile") or (_adobe_rgb() if _is_option_file(image) else None)
    if not isinstance(profile, bytes) or image.mode in ("1", "LAB"):
        return None
    if image.mode == "CMYK":
        return _transform(profile, "CMYK")
    # Pillow opens a 16-bit PNG of grey and alpha as RGBA, though it reads it as grey.
    grey = Image.getmodebase(image.mode) == "L" or any(tile[3] == "LA;16B" for tile in image.tile)
    return _transform(profile, "L" if grey else "RGB")


def convert(pixels: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    """Apply a `to_srgb` transform to uint8 (height, width, 3, or 4 for CMYK), giving RGB uint8."""
    mode = transform.input_mode
    samples = pixels[..., 0] if mode == "L" else pixels
    image = Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), samples.tobytes())
    return np.asarray(transform.apply(image))


@lru_cache(maxsize=16)
def _transform(data: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        if _MODES.get(profile.profile.xcolor_space) != mode:
            return None
        # NOCACHE drops the cache of the last pixel, so that threads can share the transform.
        transform = ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
        name = profile.profile.profile_description or ""
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    return None if mode != "CMYK" and _is_srgb(transform, name) else transform


def _is_srgb(transform: ImageCms.ImageCmsTransform, name: str) -> bool:
    """Whether a transform changes next to nothing. Names mislead: linear profiles say sRGB too."""
    levels = np.arange(15, 256, 16, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    if transform.input_mode == "L":
        colours = colours[..., [0, 0, 0]]
    change = np.abs(convert(colours, transform).astype(int) - colours)
    return bool(change.max() <= _ROUNDING or ("srgb" in name.lower() and change.mean() <= _VARIANT))


def _is_option_file(image: Image.Image) -> bool:
    """Whether a camera marked a JPEG as Adobe RGB in the DCF standard's way, with no profile."""
    # The search spares other files the cost of parsing EXIF's inner directories.
    if image.format != "JPEG" or b"R03" not in image.info.get("exif", b""):
        return False
    try:
        exif = image.getexif()
        says_srgb = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1
        index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, struct.error):
        return False
    # An editor that converts to sRGB may leave the index behind.
    return index == "R03" and not says_srgb


@cache
def _adobe_rgb() -> bytes:
    """A minimal ICC profile of Adobe RGB (1998), which Pillow cannot create."""

    def xyz(*values: float) -> bytes:
        return struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in values))

    gamma = struct.pack(">4s4xIH2x", b"curv", 1, 563)  # in 256ths
    white = xyz(0.9642, 1, 0.8249)
    tags = {
        b"wtpt": white,
        b"rXYZ": xyz(0.60974, 0.31111, 0.01947),
        b"gXYZ": xyz(0.20528, 0.62567, 0.06087),
        b"bXYZ": xyz(0.14919, 0.06322, 0.74457),
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), gamma),
    }
    table, offset = b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table += struct.pack(">4sII", name, offset, len(tag))
        offset += len(tag)
    header = struct.pack(
        ">I4xB3x12s12x4s28x12s48xI", offset, 2, b"mntrRGB XYZ ", b"acsp", white[8:], len(tags)
    )
    return b"".join([header, table, *tags.values()])
