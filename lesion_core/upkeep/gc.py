"""Merging small parts, and removing what nothing refers to."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from lesion_core.catalog.collection import Collection
from lesion_core.encoders.spec import FACTS, FAILURES, Weights
from lesion_core.encoders.weights import file_name
from lesion_core.errors import MissingResults
from lesion_core.extraction.specs import Specs
from lesion_core.learning.model import CARD, read_card
from lesion_core.recipes.loading import parse_recipe
from lesion_core.store.folder import Location
from lesion_core.store.history import History
from lesion_core.store.packing import unpack
from lesion_core.store.results import ResultSet, array_of, rows_of
from lesion_core.store.workspace import Workspace
from lesion_core.upkeep.status import size_of

_PART_ROWS = 1024
_GRACE = 24 * 3600  # on object storage, a flow on another machine may still commit its files


def collect_garbage(location: Location) -> dict[str, Any]:
    """Beside a running flow this only merges, since the flow may be about to refer to anything."""
    workspace = Workspace(location)
    before = size_of(workspace)
    with workspace.exclusive("gc"), workspace.exclusive(wait=False) as idle:
        collection = Collection(workspace)
        present = {file.content for file in collection.listing.files}
        # Without a list of files, nothing says which rows are wanted.
        pruning = idle and bool(present or not collection.setup.sources)
        removed = _remove_unreferenced(collection) if pruning else 0
        merged = rows = 0
        for key in (workspace / "results").names():
            results = ResultSet(workspace.results(key))
            parts, dropped = rewrite(results, lambda content: not pruning or content in present)
            merged, rows = merged + parts, rows + dropped
    return {
        "merged_parts": merged,
        "removed_rows": rows,
        "removed_files": removed,
        "freed_bytes": max(0, before - size_of(workspace)),
        "flow_running": not idle,
    }


def rewrite(results: ResultSet, keep: Callable[[str], bool], merge: bool = True) -> tuple[int, int]:
    """Replace the parts that are small or hold unwanted rows; count them, and the rows dropped.

    New parts are committed before old ones go, so a reader always finds every row.
    """
    index, parts = results.index(), results.parts()
    live = {
        record: [
            place
            for place, row in enumerate(rows_of(table))
            if index[row] == (record, place) and keep(row[0])
        ]
        for record, table in parts.items()
    }
    stale = [record for record in parts if len(live[record]) < len(parts[record])]
    small = [record for record in parts if merge and len(live[record]) < _PART_ROWS // 2]
    chosen = list(dict.fromkeys(stale + (small if len(small) > 1 else [])))
    batches, filled = defaultdict(list), 0
    for record in chosen:
        if live[record]:
            batches[filled // _PART_ROWS].append(parts[record].take(live[record]))
            filled += len(live[record])
    numbers = results.folder.url.rpartition("/")[2].startswith("features-")
    for tables in batches.values():
        table = pa.concat_tables(tables)
        try:
            results.write(table, results.values(rows_of(table)) if numbers else None)
        except MissingResults:  # a damaged part has just been withdrawn: start again without it
            results.refresh()
            return rewrite(results, keep, merge)
    for record in chosen:
        results.discard(record)
    return len(chosen), sum(len(parts[record]) - len(live[record]) for record in chosen)


def _remove_unreferenced(collection: Collection) -> int:
    workspace, setup = collection.workspace, collection.setup
    files = workspace.tree()
    history, keys, weights = History(workspace), {FACTS, FAILURES}, set()
    if setup.recipe:
        specs = Specs(workspace, parse_recipe(setup.recipe), setup.weights, bool(setup.masks))
        keys |= {*specs.feature_keys(), *(spec.key for spec in specs.extraction().outlines)}
    weights |= set(map(file_name, setup.weights.values()))
    for name in workspace.models.names():
        if f"models/{name}/{CARD}" in files:
            uses = read_card(workspace.models / name)["uses"]
            fits_too = name in (history.current, history.newest)
            keys |= {key for key in uses if fits_too or "-" in key}
    for key in (workspace / "artifacts/lessons").names():  # learned stages stay pinned
        if data := workspace.artifact("lessons", key):
            weights |= {file_name(Weights(**step["weights"])) for step in unpack(data)["steps"]}
    trained = _age(files.get(f"models/{history.newest}/{CARD}"))
    learning = any("/checkpoints-" in path and _age(files[path]) < trained for path in files)
    committed = {
        (path.split("/")[1], array_of(path.rpartition("/")[2]))
        for path in files
        if "/rows/" in path
    }

    def is_garbage(path: str) -> bool:
        top, *below = path.split("/")
        if not workspace.local and _age(files[path]) < _GRACE:
            return False
        if path.endswith(".tmp") and path.rpartition("/")[2].startswith("."):
            return True
        if top == "results":
            return below[0] not in keys or (
                below[1] == "values" and (below[0], below[2]) not in committed
            )
        if top == "artifacts" and below[0] != "lessons":
            # A fit since the newest model belongs to a training run that is yet to finish.
            return below[1] not in keys and _age(files[path]) > trained
        return top == "weights" and below[0] not in weights and not learning

    garbage = sorted(filter(is_garbage, files), key=lambda path: "/rows/" not in path)
    for path in garbage:
        workspace.remove(path)
    for folder in {path.rpartition("/")[0] for path in garbage} if workspace.local else ():
        while folder and not (workspace / folder).tree():
            workspace.remove(folder)
            folder = folder.rpartition("/")[0]
    return len(garbage)


def _age(info: dict[str, Any] | None) -> float:
    if info is None:
        return float("inf")
    written = info.get("mtime") or info.get("LastModified")
    return (
        time.time() - (written if isinstance(written, float) else written.timestamp())
        if written
        else 0
    )
