"""The report to send to others, with its charts as SVG and its tables as CSV."""

import json
from typing import Any

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.report.charts import charts
from lesion_core.report.pages import render
from lesion_core.store.checksummed import write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum


def write_report(folder: Folder, metrics: dict[str, Any]) -> None:
    """`metrics.json` is written last, and marks the report as complete."""
    drawn = charts(metrics)
    files = {f"figures/{name}.svg": data for name, data in drawn.items()}
    files |= {f"tables/{name}.csv": _csv(rows) for name, rows in _tables(metrics).items() if rows}
    files["report.html"] = render("report.html", m=metrics, charts=drawn)
    files["metrics.json"] = json.dumps(metrics, indent=1).encode()
    for name in folder.names():
        if name.startswith("checksums."):
            folder.remove(name)
    sums = {name: checksum(data) for name, data in files.items()}
    write_checksummed(folder, "checksums", "json", json.dumps(sums).encode())
    for name, data in files.items():
        folder.write(name, data)


def _tables(metrics: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    chosen, classes = metrics["chosen"], metrics["classes"]
    protocols = {"leak-free": metrics["systems"], "paper, with leaks": metrics["paper_protocol"]}
    everyone = [
        ({"system": s["name"], "protocol": p}, s) for p, own in protocols.items() for s in own
    ]
    return {
        "systems": [
            names | system["test"] | {"milliseconds": system["milliseconds"]}
            for names, system in everyone
        ],
        "classes": [
            names | {"class": name} | figures
            for names, system in everyone
            for name, figures in system["test"]["classes"].items()
        ],
        "steps": [
            names | {"step": step["name"]} | {k: v for k, v in step.items() if k != "name"}
            for names, system in everyone
            for step in system["steps"]
        ],
        "slices": [
            {"by": kind, "value": value} | figures
            for kind, own in chosen["slices"].items()
            for value, figures in own.items()
        ],
        "confusion": [
            {"true \\ predicted": name} | dict(zip(classes, row, strict=True))
            for name, row in zip(classes, chosen["test"]["confusion"], strict=True)
        ],
    }


def _csv(rows: list[dict[str, Any]]) -> bytes:
    """A figure takes three columns. Other nested values stay in `metrics.json`."""
    columns: dict[str, list[Any]] = {}
    for name, first in rows[0].items():
        if isinstance(first, dict) and first.keys() == {"value", "low", "high"}:
            for part, column in (("value", name), ("low", f"{name}_low"), ("high", f"{name}_high")):
                columns[column] = [row[name][part] for row in rows]
        elif not isinstance(first, dict | list):
            columns[name] = [row[name] for row in rows]
    return csv_bytes(columns)
