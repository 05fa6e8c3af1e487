"""Tables that are given as pandas DataFrames. A workspace keeps them as CSV text."""

import csv
import io
import math
import os
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from lesion_core.errors import LesionError
from lesion_core.store.locations import Location
from lesion_core.store.setup import Frame

if TYPE_CHECKING:
    import pandas as pd

    from lesion_core.catalog.tables import Table

Tables: TypeAlias = "Location | pd.DataFrame | Iterable[Location | pd.DataFrame]"
NAME = "DataFrame"
_IDENTIFYING = frozenset({"row", "image", "key"})


def is_frame(table: object) -> bool:
    return hasattr(table, "to_csv")


def listed(tables: Any) -> list[Any]:
    """One table, several or none, as a list."""
    single = isinstance(tables, str | os.PathLike) or is_frame(tables)
    return [tables] if single else list(tables or ())


def files_and_frames(
    labels: "Tables | None" = (), metadata: "Tables | None" = ()
) -> tuple[list[Location], list[Location], list[Frame]]:
    """The files of labels, the files of metadata, and the DataFrames of either."""
    files: tuple[list[Any], list[Any]] = [], []
    frames = []
    for kind, tables in enumerate((labels, metadata)):
        for table in listed(tables):
            if is_frame(table):
                frames.append(Frame(text=_as_csv(table), is_labels=kind == 0))
            else:
                files[kind].append(table)
    return *files, frames


def named(frames: Sequence[Frame]) -> dict[str, bytes]:
    """The frames by the names that messages give them."""
    return {f"{NAME} {number}": frame.text.encode() for number, frame in enumerate(frames, 1)}


def with_newer(frames: Sequence[Frame], newer: Sequence[Frame]) -> list[Frame]:
    """Append one call's frames, and drop the earlier ones that they overrule entirely."""
    last = max((frame.call for frame in frames), default=0)
    if not newer or [frame._replace(call=0) for frame in frames if frame.call == last] == list(
        newer
    ):
        return list(frames)
    every = [*frames, *(frame._replace(call=last + 1) for frame in newer)]
    kept = []
    for frame, table in zip(every, overruled(every, list(map(_read, every))), strict=True):
        if frame.call > last and frame.is_labels and "label" not in table.has:
            raise LesionError(f"The {NAME} of labels has none. Give it a column `label`.")
        if frame.call > last or any(_filled(table, c).any() for c in table.has - _IDENTIFYING):
            kept.append(frame)
    return kept


def overruled(frames: Sequence[Frame], tables: Sequence["Table"]) -> list["Table"]:
    """Blank the cells for which a later call has given others. Within a call, none gives way.

    Only a frame of labels overrules a label of that kind, and only there does an empty cell count.
    """
    result = []
    for frame, table in zip(frames, tables, strict=True):
        rows = table.rows.copy()
        for later, other in zip(frames, tables, strict=True):
            for column in other.has - _IDENTIFYING if later.call > frame.call else ():
                if column == "label" and later.is_labels:
                    rows.loc[rows["key"].isin(other.rows["key"]), column] = ""
                elif column != "label" or not frame.is_labels:
                    given = rows["key"].isin(other.rows["key"][_filled(other, column)])
                    rows.loc[given, column] = math.nan if column == "age" else ""
        result.append(table._replace(rows=rows))
    return result


def without_images(frames: Sequence[Frame], keys: Collection[str]) -> list[Frame]:
    """The frames without the rows whose image has one of these match keys."""
    kept = []
    for frame in frames:
        rows = _read(frame).rows
        dropped = set(rows["row"][rows["key"].isin(list(keys))])
        reader, out, line = csv.reader(io.StringIO(frame.text, newline="")), io.StringIO(), 1
        for cells in reader:
            if line not in dropped:
                csv.writer(out).writerow(cells)
            line = reader.line_num + 1
        kept += [frame._replace(text=out.getvalue())] if len(dropped) < len(rows) else []
    return kept


def _filled(table: "Table", column: str) -> "pd.Series":
    return table.rows[column].notna() & (table.rows[column] != "")


def _as_csv(frame: Any) -> str:
    """An index counts as a column if it has a name, or holds text. A Series holds labels."""
    if frame.ndim == 1:
        frame = frame.to_frame("label" if frame.name is None else frame.name)
    if frame.index.names == [None] and frame.index.inferred_type == "string":
        frame = frame.rename_axis("name")  # the heading of images that any other comes before
    levels = [name for name in frame.index.names if name and name not in frame.columns]
    return (frame.reset_index(levels) if levels else frame).to_csv(index=False)


def _read(frame: Frame) -> "Table":
    from lesion_core.catalog.tables import read_table

    return read_table(frame.text.encode(), NAME)
