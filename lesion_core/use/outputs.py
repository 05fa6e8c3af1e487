"""Telling Lesionflow's own output files from a user's, by their content alone.

So a command can write its output again on any machine, yet leaves a file alone once someone has
added to it or saved it from another program.
"""

import csv
import io
import math
import zlib
from collections.abc import Callable, Iterable, Sequence

from lesion_core.catalog.listing import File
from lesion_core.catalog.sources import MAX_BYTES, is_picture
from lesion_core.recipes.diagnoses import ISIC_2018_CLASSES, ISIC_CLASSES
from lesion_core.store.guard import Claim, Inputs
from lesion_core.store.keys import checksum
from lesion_core.store.locations import file_system
from lesion_core.store.setup import StoredSetup
from lesion_core.store.workspace import Workspace

FLAGS = ("refer", "unfamiliar", "seen", "poor_quality")
_PNG_END, _PNG_MARK = 12, 55  # the lengths of the last chunk, and of ours before it


def inputs_of(
    files: Iterable[File],
    workspace: Workspace | None,
    others: Sequence[str] = (),
    *,
    output: str = "",
) -> Inputs:
    """The images and `others` of one command, and all that the workspace reads or keeps."""
    urls = {url for file in files for url in (file.url, file.source)} | set(others)
    if workspace is None:
        return Inputs(tuple(urls))
    setup = StoredSetup(workspace).value
    remembered = [url for place in setup.places for url in place.candidates(workspace)]
    folders = remembered if is_picture(output) else []
    return Inputs((*urls, *remembered), tuple(folders), (workspace.url,))


def claim_by_content(is_ours: Callable[[bytes], bool], inputs: Inputs, overwrite: bool) -> Claim:
    def by_content(url: str) -> bool:
        fs, path = file_system(url)
        return fs.isfile(path) and fs.size(path) <= MAX_BYTES and is_ours(fs.cat_file(path))

    return Claim(by_content, inputs, overwrite)


def is_predictions(data: bytes) -> bool:
    """Whether this is a table from `lesion predict`, in either format."""
    try:
        header, *rows = csv.reader(io.StringIO(data.decode(), newline=""), strict=True)
        columns = dict(
            zip(header, zip(*rows, strict=True) if rows else [()] * len(header), strict=True)
        )
        flags = [columns.pop(name) for name in FLAGS if name in columns]
        is_isic = header[1:] in ([*ISIC_CLASSES, "UNK"], list(ISIC_2018_CLASSES))
        for name in ("image",) if is_isic else ("image", "prediction"):
            del columns[name]
        numbers = {name: list(map(float, cells)) for name, cells in columns.items()}
    except (ValueError, KeyError, csv.Error):
        return False
    if not data.endswith(b"\r\n") or not {c for cells in flags for c in cells} <= {"true", "false"}:
        return False
    if is_isic:
        # ISIC's ground truth has the same header, but only ones and zeros.
        numbers.pop("UNK", None)
        if all(value in (0, 1) for values in numbers.values() for value in values):
            return False
    elif len(flags) < 2 or header[-1] not in FLAGS:
        return False
    return all(
        math.isclose(sum(row), 1, abs_tol=1e-9) for row in zip(*numbers.values(), strict=True)
    )


def is_explanations(data: bytes) -> bool:
    """Whether this is a page from `lesion predict --report`."""
    signs = b"<h1>Predictions</h1>", b'<p class="warning">This page holds pictures and file names.'
    return all(sign in data for sign in signs)


def marked_png(png: bytes) -> bytes:
    """The file with a text chunk that holds its checksum. Any edit breaks that."""
    text = b"Lesionflow\0" + checksum(png).encode()
    chunk = b"tEXt" + text
    mark = len(text).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return png[:-_PNG_END] + mark + png[-_PNG_END:]


def is_marked_png(data: bytes) -> bool:
    return data == marked_png(data[: -_PNG_END - _PNG_MARK] + data[-_PNG_END:])
