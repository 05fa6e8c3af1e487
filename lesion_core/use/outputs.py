"""Telling Lesionflow's own output files from a user's, by their content alone.

So a command can write its output again on any machine, yet leaves a file alone once someone has
added to it or saved it from another program.
"""

import csv
import io
import math
import posixpath
import zlib
from collections.abc import Callable, Iterable, Sequence

from lesion_core.catalog.listing import File
from lesion_core.catalog.sources import MAX_BYTES, PNG_MARK, is_picture
from lesion_core.errors import LesionError
from lesion_core.recipes.diagnoses import ISIC_2018_CLASSES, ISIC_CLASSES
from lesion_core.store.folder import Folder
from lesion_core.store.guard import Claim, Inputs, require_writable
from lesion_core.store.keys import checksum
from lesion_core.store.locations import Location, absolute, file_system
from lesion_core.store.setup import StoredSetup
from lesion_core.store.workspace import Workspace

FLAGS = ("refer", "unfamiliar", "seen", "poor_quality")
UNLABELLED = "predictions/unlabelled.csv"  # in a workspace, from scheduled runs
_PNG_END, _MARK_SIZE = 12, 55  # the lengths of the last chunk, and of ours before it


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


class OutputFile:
    """One file to write. It is checked at once, so that no work is done in vain."""

    def __init__(
        self, location: Location, is_ours: Callable[[bytes], bool], inputs: Inputs, overwrite: bool
    ) -> None:
        self.url = absolute(location)
        parent, self._name = posixpath.split(self.url)
        self._folder = Folder(parent, claim_by_content(is_ours, inputs, overwrite))
        if self._folder.fs.isdir(self._folder.path(self._name)):
            raise LesionError(f"{self.url} is a folder. Name a file as the output.")
        require_writable(self.url, self._folder.claim)

    def write(self, data: bytes) -> None:
        self._folder.write(self._name, data)


def is_predictions(data: bytes) -> bool:
    """Whether this is a table from `lesion predict`, in either format."""
    try:
        header, *rows = csv.reader(io.StringIO(data.decode(), newline=""), strict=True)
        columns = dict(
            zip(header, zip(*rows, strict=True) if rows else [()] * len(header), strict=True)
        )
        flags = [columns.pop(name) for name in FLAGS if name in columns]
        is_isic = header[1:] in ([*ISIC_CLASSES, "UNK"], list(ISIC_2018_CLASSES))
        del columns["image"]
        predicted = set(() if is_isic else columns.pop("prediction"))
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
    if not predicted <= {*numbers, *(name.removeprefix("p_") for name in numbers)}:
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
    chunk = PNG_MARK + checksum(png).encode()
    mark = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return png[:-_PNG_END] + mark + png[-_PNG_END:]


def is_marked_png(data: bytes) -> bool:
    return data == marked_png(data[: -_PNG_END - _MARK_SIZE] + data[-_PNG_END:])
