"""Checks that a JPEG file holds its whole picture. Decoders fill what is missing with grey."""

import io
import re
from collections.abc import Iterator

import simplejpeg
from PIL import JpegImagePlugin

_SCAN = 0xDA
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
_LOST_DATA = re.compile(r"premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def checked_copy(data: bytes) -> bytes:
    """Return the JPEG file `data` without metadata or stray bytes, for a lenient decoder.

    Raises `ValueError` if it has lost part of its picture, whatever else is odd about it.
    """
    # Strict mode stops at its first complaint, so a harmless one could hide a real loss.
    tidy = _tidy(data)
    complaint = _complaint(tidy)
    if "extraneous" in complaint:
        # A download that stopped can leave zeros, which decode as if they were picture.
        complaint = _complaint(tidy[:-2].rstrip(b"\x00") + bytes(8) + tidy[-2:])
    if _LOST_DATA.search(complaint):
        raise ValueError(complaint)
    if "subsampling" in complaint and _reads_past_end(tidy):
        raise ValueError("the JPEG data ends before the picture does")
    return tidy


def _complaint(data: bytes) -> str:
    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and bytes of each segment of a JPEG file's first picture."""
    position = 2
    while (found := _MARKER.search(data, position)) and found[0] != b"\xff\xd9":
        kind, position = found[0][1], found.end()
        if kind == 0x01 or 0xD0 <= kind <= 0xD8:
            continue
        position += int.from_bytes(data[position : position + 2])
        if kind == _SCAN:
            end = _END_OF_SCAN.search(data, position)
            position = end.start() if end else len(data)
        yield kind, data[found.start() : position]


def _tidy(data: bytes) -> bytes:
    """A JPEG without metadata or stray bytes. APP14 stays, because it names the colour space."""
    kept = (segment for kind, segment in _segments(data) if not 0xE0 <= kind <= 0xED)
    return b"".join([b"\xff\xd8", *kept, b"\xff\xd9"])


def has_every_scan(data: bytes) -> bool:
    """Whether each channel of the progressive JPEG file `data` gets its finest detail."""
    # A cut between scans only blurs the picture, so no decoder complains of it.
    begun: set[int] = set()
    finished: set[int] = set()
    for kind, scan in _segments(data):
        if kind == _SCAN:
            end = 5 + 2 * scan[4]
            channels, (_, last_frequency, bits) = scan[5:end:2], scan[end : end + 3]
            begun.update(channels)
            if last_frequency == 63 and bits & 0x0F == 0:
                finished.update(channels)
    return begun == finished


def _reads_past_end(tidy: bytes) -> bool:
    """Whether a JPEG that only a lenient decoder can read ends before its picture does."""
    # A decoder that runs out of data reads whatever follows, so filler changes its output.
    pictures = []
    for filler in (b"", b"\x5a\xc3\x17" * 64):
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(tidy[:-2] + filler + tidy[-2:]))
        image.draft(None, (max(1, image.width // 8), max(1, image.height // 8)))
        pictures.append(image.tobytes())
    return pictures[0] != pictures[1]
