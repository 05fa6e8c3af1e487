"""The Parquet columns of each kind of result."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lesion_core.encoders.spec import FACTS, FAILURES
from lesion_core.errors import MissingResults
from lesion_core.store.results import ROW_FIELDS, ResultSet, Row
from lesion_core.store.workspace import Workspace

_MOST_CRASHES, _CRASH_SECONDS = 3, 24 * 3600
_FIELDS = {
    "features": [("milliseconds", pa.float32())],
    "facts": [
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("fingerprint", pa.binary()),
        ("detail", pa.float32()),
    ],
    "sketches": [],
    "outlines": [("contour", pa.binary()), ("doubt", pa.string())],
    "failures": [("reason", pa.string()), ("expires", pa.float64())],
}


def schema_of(key: str) -> pa.Schema:
    return pa.schema(ROW_FIELDS + _FIELDS[key.split("-")[0]])


def has_arrays(key: str) -> bool:
    return key.startswith(("features-", "sketches-"))


def write_results(
    workspace: Workspace, key: str, rows: Sequence[Row], values: list[Any], seconds: float = 0
) -> None:
    """Store one part of a result set. `seconds` is the encoder's time for all of its rows."""
    kind, numbers = key.split("-")[0], None
    if has_arrays(key):
        numbers = np.stack(values)
        values = [{"milliseconds": 1000 * seconds / len(rows)}] * len(rows)
    if kind == "outlines":
        values = [
            {"contour": contour.astype("<f4").tobytes(), "doubt": doubt}
            for contour, doubt in values
        ]
    columns = list(zip(*rows, strict=True))
    columns += [tuple(value[name] for value in values) for name, _ in _FIELDS[kind]]
    table = pa.table(list(map(list, columns)), schema=schema_of(key))
    ResultSet(workspace.results(key)).write(table, numbers)


def read_outlines(
    workspace: Workspace, key: str, records: Iterable[str] | None = None
) -> dict[str, Any]:
    from lesion_core.imaging.segment import Outline

    return {
        content: Outline(np.frombuffer(row["contour"], "<f4").reshape(-1, 2), row["doubt"])
        for content, row in ResultSet(workspace.results(key)).by_content(records).items()
    }


def stored_reader(workspace: Workspace, key: str) -> Callable[[list[Row]], dict[Row, Any]]:
    """Return a function that looks up un-augmented rows, and omits those that are not stored."""
    results = ResultSet(workspace.results(key))
    if not has_arrays(key):
        known = results.by_content() if key == FACTS else read_outlines(workspace, key)
        return lambda rows: {row: known[row[0]] for row in rows if row[0] in known}

    def read(rows: list[Row]) -> dict[Row, Any]:
        rows = [row for row in rows if row in results.index()]
        try:
            return dict(zip(rows, results.values(rows), strict=True))
        except MissingResults:
            return read(rows)  # without the part that has just been found damaged

    return read


def encoder_milliseconds(results: ResultSet) -> float:
    """The median encoding time of an image, on the workers that computed the set."""
    return float(np.median(np.concatenate([t["milliseconds"] for t in results.parts().values()])))


def record_crash(workspace: Workspace, content: str, reason: str) -> None:
    """Record that an image crashed a worker. It expires, since the cause may be temporary."""
    # Each crash is stored as another variant of the image.
    tries = sum(row[0] == content for row in ResultSet(workspace.results(FAILURES)).index())
    value = {"reason": reason, "expires": time.time() + _CRASH_SECONDS}
    write_results(workspace, FAILURES, [(content, tries)], [value])


def read_set_aside(workspace: Workspace) -> dict[str, str]:
    """The images to skip, by content, with the reason: unreadable, or crashing repeatedly."""
    parts = ResultSet(workspace.results(FAILURES)).parts().values()
    rows = [row for table in parts for row in table.to_pylist()]
    crashes = Counter(row["content"] for row in rows if (row["expires"] or 0) > time.time())
    return {
        row["content"]: row["reason"]
        for row in rows
        if row["expires"] is None or crashes[row["content"]] >= _MOST_CRASHES
    }
