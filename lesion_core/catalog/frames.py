"""Tables that are given as pandas DataFrames. A workspace keeps them as CSV text."""

import csv
import io
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.store.locations import Location

if TYPE_CHECKING:
    import pandas as pd

    from lesion_core.catalog.tables import Table

Tables: TypeAlias = "Location | pd.DataFrame | Iterable[Location | pd.DataFrame]"
NAME = "DataFrame"


def files_and_frames(*arguments: "Tables | None") -> tuple[list[Location], list[str]]:
    """Separate the paths from the DataFrames, which become CSV text."""
    given: list[Any] = []
    for tables in arguments:
        if isinstance(tables, str | os.PathLike) or hasattr(tables, "reset_index"):
            given.append(tables)
        else:
            given += tables or ()
    frames = [_as_csv(table) for table in given if hasattr(table, "reset_index")]
    return [table for table in given if not hasattr(table, "reset_index")], frames


def named(frames: Sequence[str]) -> dict[str, bytes]:
    """The frames by the names that messages give them."""
    return {f"{NAME} {number}": text.encode() for number, text in enumerate(frames, 1)}


def with_newer(frames: Sequence[str], newer: Sequence[str]) -> list[str]:
    """Append `newer`, and drop each earlier frame that a newer one overrules entirely."""
    if list(frames[len(frames) - len(newer) :]) == list(newer):
        return list(frames)
    tables = list(map(_read, newer))

    def is_overruled(old: "Table") -> bool:
        return any(
            old.has <= new.has and old.rows["key"].isin(new.rows["key"]).all() for new in tables
        )

    return [*(text for text in frames if not is_overruled(_read(text))), *newer]


def overruled(tables: Mapping[str, "Table"]) -> dict[str, "Table"]:
    """Blank each frame's cells for the images and columns that a later frame has too."""
    frames = [name for name in tables if name.startswith(NAME)]
    result = dict(tables)
    for position, name in enumerate(frames):
        rows = tables[name].rows.copy()
        for later in map(tables.__getitem__, frames[position + 1 :]):
            for column in later.has - {"row", "image", "key"}:
                shared = rows["key"].isin(later.rows["key"])
                rows.loc[shared, column] = math.nan if column == "age" else ""
        result[name] = tables[name]._replace(rows=rows)
    return result


def without_images(frames: Sequence[str], keys: Collection[str]) -> list[str]:
    """The frames without the rows whose image has one of these match keys."""
    kept = []
    for text in frames:
        rows = _read(text).rows
        dropped = set(rows["row"][rows["key"].isin(list(keys))])
        reader, out, line = csv.reader(io.StringIO(text, newline="")), io.StringIO(), 1
        for cells in reader:
            if line not in dropped:
                csv.writer(out).writerow(cells)
            line = reader.line_num + 1
        kept += [out.getvalue()] if len(dropped) < len(rows) else []
    return kept


def _as_csv(frame: Any) -> str:
    """A named index counts as a column."""
    levels = [
        name for name in frame.index.names if name and name not in getattr(frame, "columns", ())
    ]
    return csv_bytes(frame.reset_index(levels) if levels else frame.reset_index(drop=True)).decode()


def _read(text: str) -> "Table":
    from lesion_core.catalog.tables import read_table

    return read_table(text.encode(), NAME)
