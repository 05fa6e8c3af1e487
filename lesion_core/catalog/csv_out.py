"""CSV files that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# Text that already looks escaped is escaped again, so that reading it back is exact.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def spreadsheet_safe(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unescaped(text: str) -> str:
    """Undo `spreadsheet_safe`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def csv_bytes(frame: pd.DataFrame | Mapping[str, Sequence[Any]]) -> bytes:
    """Named columns of equal length as UTF-8 CSV. Missing values are empty cells."""
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(spreadsheet_safe(str(name)) for name in frame)
    writer.writerows(zip(*(map(_cell, frame[name]) for name in frame), strict=True))
    return out.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> str:
    if isinstance(value, str):
        return spreadsheet_safe(value)
    # Going by the printed form covers NumPy's and pandas' scalars without importing either.
    text = str(value)
    if text in ("None", "nan", "<NA>", "NaT"):
        return ""
    if text in ("True", "False"):
        return text.lower()
    return text if isinstance(value, Number) else spreadsheet_safe(text)
