"""The report to send to others, with its charts as SVG and its tables as CSV."""

import json
from typing import Any

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.evaluation.results import Estimate
from lesion_core.report.charts import charts
from lesion_core.report.pages import render
from lesion_core.report.summary import Report
from lesion_core.report.words import groups_in_words, referral_in_words
from lesion_core.store.checksummed import write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum

Row = dict[str, Any]  # of a table


def write_report(folder: Folder, report: Report) -> None:
    """`metrics.json` is written last, and marks the report as complete."""
    drawn, metrics = charts(report), report.model_dump(mode="json")
    files = {f"figures/{name}.svg": data for name, data in drawn.items()}
    files |= {f"tables/{name}.csv": _csv(rows) for name, rows in _tables(report).items() if rows}
    referral = referral_in_words(report.classes, report.referred_classes or [])
    groups = groups_in_words(report.data.groups or {})
    files["report.html"] = render(
        "report.html", m=report, charts=drawn, referral=referral, groups=groups
    )
    files["metrics.json"] = json.dumps(metrics, indent=1).encode()
    for name in folder.names():
        if name.startswith("checksums."):
            folder.remove(name)
    sums = {name: checksum(data) for name, data in files.items()}
    write_checksummed(folder, "checksums", "json", json.dumps(sums).encode())
    for name, data in files.items():
        folder.write(name, data)


def _tables(report: Report) -> dict[str, list[Row]]:
    protocols = {"leak-free": report.systems, "paper, with leaks": report.paper_protocol}
    systems = [({"system": s.name, "protocol": p}, s) for p in protocols for s in protocols[p]]
    confusion = zip(report.classes, report.chosen.test.confusion, strict=True)
    return {
        "systems": [
            names | dict(system.test) | {"milliseconds": system.milliseconds}
            for names, system in systems
        ],
        "classes": [
            names | {"class": name} | dict(metrics)
            for names, system in systems
            for name, metrics in system.test.classes.items()
        ],
        "steps": [
            names | {"step": step.name} | {k: v for k, v in step if k != "name"}
            for names, system in systems
            for step in system.steps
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


def _csv(rows: list[Row]) -> bytes:
    """An estimate takes three columns. Other nested values stay in `metrics.json`."""
    columns: dict[str, list[Any]] = {}
    for name, first in rows[0].items():
        if isinstance(first, Estimate):
            for part, column in (("value", name), ("low", f"{name}_low"), ("high", f"{name}_high")):
                columns[column] = [getattr(row[name], part) for row in rows]
        elif isinstance(first, str | int | float):
            columns[name] = [row[name] for row in rows]
    return csv_bytes(columns)
