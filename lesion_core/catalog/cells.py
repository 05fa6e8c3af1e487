"""Parse a CSV file of any usual encoding and separator into named columns of text."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from bs4 import UnicodeDammit

from lesion_core.catalog.csv_out import unescaped
from lesion_core.errors import LesionError
from lesion_core.recipes.diagnoses import slug

MAX_BYTES = 500_000_000
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WORD = re.compile(r"[^\W_]")
_PADDING = re.compile(r"^[\s\u200b\ufeff]+|(?<![\s\u200b\ufeff])[\s\u200b\ufeff]+$")

T = TypeVar("T")


@dataclass(frozen=True)
class Sheet:
    """The cells under a header, by column. `lines` has each row's line number in the file."""

    name: str
    header: list[str]
    columns: list[Sequence[str]]
    lines: list[int]

    def find(self, names: Sequence[str]) -> int | None:
        """The index of the column headed by the first of `names` that is present."""
        headings = [heading(text) for text in self.header]
        for name in names:
            found = [index for index, text in enumerate(headings) if text == name]
            if any(self.columns[index] != self.columns[found[0]] for index in found[1:]):
                raise LesionError(
                    f"{self.name} has {len(found)} columns named {self.header[found[0]]!r} that "
                    "differ, and the wrong one might be read. Rename or remove all but one."
                )
            if found:
                return found[0]
        return None

    def read(self, column: int, parse: Callable[[str], T]) -> list[T]:
        """Parse each distinct cell once. `parse` refuses a cell by raising ValueError."""
        cells = self.columns[column]
        parsed = {}
        for cell in dict.fromkeys(cells):
            try:
                parsed[cell] = parse(tidy(cell))
            except ValueError as error:
                problem = f"{cell[:60]!r} in column {self.header[column]!r} {error}"
                raise self.error(cells.index(cell), problem) from None
        return [parsed[cell] for cell in cells]

    def error(self, row: int, problem: str) -> LesionError:
        return LesionError(f"{self.name} row {self.lines[row]}: {problem}")


def heading(text: str) -> str:
    """Normalise a column's name: drop case, punctuation and a final note, as in `Age (years)`."""
    return slug(re.sub(r"\([^()]*\)\s*$", "", text))


def tidy(cell: str) -> str:
    """Strip a cell's padding, and the escapes that make a spreadsheet treat it as text."""
    text = cell.strip() if cell.isascii() else _PADDING.sub("", cell)
    if text.startswith('="') and text.endswith('"'):
        return text[2:-1]
    return unescaped(text)


def read_sheet(data: bytes, name: str, ids: Collection[str], known: Collection[str]) -> Sheet:
    """Read a CSV table. Its header is the row with one of `ids` and the most `known` headings."""
    text = _text(data, name)
    separator, start, header = _header(text, name, ids, known)
    width, first = len(header), header[0]
    # One flat list: a list for each row would keep the garbage collector busy in large tables.
    flat, lines = [], []
    for line, cells in _records(text, name, separator, start):
        if not _WORD.search("".join(cells)):  # Empty rows and ruled lines.
            continue
        # Files that were joined end to end repeat their header.
        if cells[0].endswith(first) and [tidy(cell) for cell in cells] == header:
            continue
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise LesionError(
                    f"{name} row {line} has {len(cells)} cells under a header of {width}, so "
                    f"values may be in the wrong columns. Put quotes around a value that holds "
                    f"{separator!r}, or name every column."
                )
            if len(cells) == 1 and any(mark in cells[0].strip() for mark in _SEPARATORS):
                raise LesionError(
                    f"{name} row {line}: {cells[0][:60]!r} is not divided by {separator!r} as the "
                    "header is. Use one separator throughout, or remove the row."
                )
            cells = (cells + [""] * width)[:width]
        flat += cells
        lines.append(line)
    if not lines:
        raise LesionError(f"{name} has a header and no rows. Add a row for each image.")
    return Sheet(name, header, [flat[column::width] for column in range(width)], lines)


def _text(data: bytes, name: str) -> str:
    if not data:
        raise LesionError(f"{name} is empty. Give it a header such as image,label and some rows.")
    if len(data) > MAX_BYTES:
        raise LesionError(
            f"{name} is larger than the {MAX_BYTES // 10**6} MB that a table may be. "
            "Check that it is the right file, or divide it into several tables."
        )
    if data.startswith(_WORKBOOKS):
        raise LesionError(
            f"{name} is an Excel workbook or another archive, not a text table. "
            "Open it in a spreadsheet and save it as CSV UTF-8."
        )
    # Use the byte-order mark, or else try these in order. Statistical guesses garble short UTF-8.
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup
    if text is None or decoded.contains_replacement_characters or "\0" in text:
        raise LesionError(f"{name} holds binary data or undecodable text. Save it as CSV UTF-8.")
    return text


def _header(
    text: str, name: str, ids: Collection[str], known: Collection[str]
) -> tuple[str, int, list[str]]:
    """Find the separator, the number of the header's last line, and the header's cells."""
    top = list(islice(io.StringIO(text[:1_000_000], newline=""), _HEADER_WITHIN))
    best, found = (0, 0), None
    for start in range(len(top)):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                reader = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
                cells = [tidy(cell) for cell in next(reader)]
                names = [heading(cell) for cell in cells if cell]
                score = (sum(word in known for word in names), len(names))
                if len(names) > 1 and score > best and any(word in ids for word in names):
                    best, found = score, (separator, start + reader.line_num, cells)
    if found is None:
        raise LesionError(
            f"{name} has no header that names an image column and at least one other. "
            f"It begins {text.strip()[:60]!r}. Start it with a row such as: image,label"
        )
    return found


def _records(text: str, name: str, separator: str, start: int) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(text, newline=""), start, None)
    # Strict, because an unclosed quote would otherwise swallow the rest of the file unnoticed.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise LesionError(
            f"{name} row {line} has a quotation mark that is unclosed or out of place ({error}), "
            "so rows may be lost. Correct it, or save the file again from a spreadsheet."
        ) from None
