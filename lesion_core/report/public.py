"""The report to send to others: a page, its figures and tables, and a methods paragraph."""

import json
from collections.abc import Mapping
from typing import Any

from lesion_core.report.charts import charts
from lesion_core.report.pages import render
from lesion_core.report.summary import Compared, Report
from lesion_core.report.tables import table_files
from lesion_core.report.words import comparison_in_words, groups_in_words, referral_in_words
from lesion_core.store.checksummed import is_intact, write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum

METRICS = "metrics.json"
_SEAL = "checksums"


def write_report(
    folder: Folder,
    report: Report | Compared,
    metrics: Mapping[str, Any] | None = None,
    others: Mapping[str, bytes] | None = None,
) -> None:
    """`metrics.json` is written last, and marks the report as complete. It is `metrics`, or else
    the report itself."""
    files = {f"figures/{name}": data for name, data in charts(report).items()}
    files["report.html"] = render(
        "report.html" if isinstance(report, Report) else "compared.html",
        m=report,
        figures=files,
        referral=referral_in_words(report.classes, report.referred_classes or []),
        groups=groups_in_words(report.data.groups or {}),
        in_words=lambda comparison: comparison_in_words(dict(comparison)),
    )
    files |= table_files(report) | {"methods.txt": f"{report.methods}\n".encode(), **(others or {})}
    files[METRICS] = json.dumps(metrics or report.model_dump(mode="json"), indent=1).encode()
    for name in files:
        folder.require_replaceable(name)
    earlier, sums = sealed(folder), {name: checksum(data) for name, data in files.items()}
    seal = write_checksummed(folder, _SEAL, "json", json.dumps(sums).encode())
    for name, data in files.items():
        folder.write(name, data)
    for name in dict.fromkeys(name for name, _ in earlier if name not in (seal, *files)):
        folder.remove(name)


def sealed(folder: Folder) -> list[tuple[str, str]]:
    """The name and checksum of each file that reports have put in a folder, their lists last."""
    names = [name for name in folder.names() if name.startswith(f"{_SEAL}.")]
    seals = {name: data for name, data in folder.read_many(names).items() if is_intact(name, data)}
    files = [pair for data in seals.values() for pair in json.loads(data).items()]
    return files + [(name, checksum(data)) for name, data in seals.items()]
