"""What a workspace holds, from listings and small JSON files alone."""

import json
import os
from typing import Any

from lesion_core.store.history import History
from lesion_core.store.layout import CARD
from lesion_core.store.locations import Location
from lesion_core.store.workspace import Workspace


def status(location: Location) -> dict[str, Any]:
    """Counts of images are as the last run found them. Stored rows are counted now."""
    workspace = Workspace(location)
    setup = workspace.state("setup", replicated=True).latest() or {}
    summary = workspace.state("summary").latest() or {}
    rows = {}
    for name, key in summary.get("features", {}).items():
        records = (workspace.results(key) / "rows").names()
        rows[name] = sum(int(record.split(".")[0].split("-")[1]) for record in records)
    history = History(workspace)
    models = {}
    for event in history.events:
        for data in workspace.models.read_many([f"{event['model']}/{CARD}"]).values():
            try:
                card = json.loads(data)
                figures = {"system": card["system"], "balanced_accuracy": card["balanced_accuracy"]}
            except (ValueError, KeyError):
                continue  # `verify` reports it
            models[event["model"]] = event | figures
    for again in filter(None, (event.get("scored_again") for event in history.events)):
        if again["model"] in models:
            models[again["model"]] |= again
    return {
        "workspace": workspace.url,
        "format": workspace.marker["format"],
        "recipe": summary.get("recipe"),
        "sources": [place["url"] for place in setup.get("sources", [])],
        "tables": [place["url"] for place in setup.get("tables", [])]
        + ["DataFrame"] * bool(setup.get("frames")),
        "last_run": {name: summary.get(name) for name in ("time", "finished")},
        "images": summary.get("images", 0),
        "failed": summary.get("failed", []),
        "skipped": summary.get("skipped", {}),
        "features": rows,
        "models": list(models.values()),
        "current_model": history.current,
        "bytes": size_of(workspace),
    }


def size_of(workspace: Workspace) -> int:
    """Models share their weights through links, which count once."""
    if not workspace.local:
        return sum(info["size"] for info in workspace.tree().values())
    sizes = {}
    for folder, _, names in os.walk(workspace.root):
        for name in names:
            try:
                stat = os.stat(f"{folder}/{name}")
            except FileNotFoundError:  # a running flow has just renamed it
                continue
            sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())
