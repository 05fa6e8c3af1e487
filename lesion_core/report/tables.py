"""A report's tables, as CSV and as LaTeX."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.evaluation.results import Estimate, SystemResult
from lesion_core.report.summary import Compared, Pooled, Report

Row = dict[str, Any]


def table_files(report: Report | Compared) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for name, rows in _tables(report).items():
        if rows:  # nested values stay in `metrics.json`
            kept = [
                k
                for k, v in rows[0].items()
                if isinstance(v, Estimate | str | int | float | None) and k != "refer"
            ]
            columns = {key: [row[key] for row in rows] for key in kept}
            files |= {f"tables/{name}.csv": _csv(columns), f"tables/{name}.tex": _latex(columns)}
    return files


def _tables(report: Report | Compared) -> dict[str, list[Row]]:
    protocols: dict[str, Sequence[SystemResult | Pooled]] = {"leak-free": report.systems}
    if isinstance(report, Report):
        protocols["paper, with leaks"] = report.paper_protocol
    systems = [({"system": s.name, "protocol": p}, s) for p in protocols for s in protocols[p]]
    confusion = zip(report.classes, report.chosen.test.confusion, strict=True)
    given = {"the image": report.chosen.test, "also age, sex and site": report.chosen.with_details}
    return {
        "systems": [
            names
            | dict(s.test)
            | ({} if isinstance(s, Pooled) else {"milliseconds": s.milliseconds})
            for names, s in systems
        ],
        "classes": [
            names | {"class": name} | dict(metrics)
            for names, system in systems
            for name, metrics in system.test.classes.items()
        ],
        "steps": [
            names | {"step": step.name} | {k: v for k, v in step if k != "name"}
            for names, system in systems
            for step in getattr(system, "steps", ())
        ],
        "folds": [
            {"system": system.name, "fold": fold, "balanced_accuracy": value}
            for _, system in systems
            for fold, value in zip(report.data.split, getattr(system, "folds", ()), strict=False)
        ],
        "comparisons": [
            dict(c)
            | {"difference": Estimate(value=c.difference, low=c.interval[0], high=c.interval[1])}
            for c in report.comparisons
        ],
        "counts": [{"part": name} | dict(counts) for name, counts in report.data.split.items()],
        "referral": [
            {"given": name} | dict(metrics.refer)
            for name, metrics in given.items()
            if metrics and metrics.refer
        ],
        "slices": [
            {"by": kind, "value": value} | dict(metrics)
            for kind, slices in report.chosen.slices.items()
            for value, metrics in slices.items()
        ],
        "confusion": [
            {"true \\ predicted": name} | dict(zip(report.classes, row, strict=True))
            for name, row in confusion
        ],
    }


def _csv(columns: dict[str, list[Any]]) -> bytes:
    """An estimate takes three columns."""
    flat = {}
    for name, cells in columns.items():
        if isinstance(cells[0], Estimate):
            for part, column in (("value", name), ("low", f"{name}_low"), ("high", f"{name}_high")):
                flat[column] = [getattr(cell, part) for cell in cells]
        else:
            flat[name] = cells
    return csv_bytes(flat)


def _latex(columns: dict[str, list[Any]]) -> bytes:
    """A tabular for the package booktabs."""

    def text(cell: Any) -> str:
        if isinstance(cell, Estimate) and cell.value is not None:
            return f"{cell.value:.3f} ({cell.low:.3f} to {cell.high:.3f})"
        if cell is None or isinstance(cell, Estimate):
            return "--"
        return f"{cell:.3f}" if isinstance(cell, float) else " ".join(str(cell).split())

    frame = pd.DataFrame({name: list(map(text, cells)) for name, cells in columns.items()})
    return frame.to_latex(index=False, escape=True).encode(errors="replace")
