"""Merging small parts, and removing what nothing refers to."""

import time
from typing import Any

from lesion_core.catalog.collection import Collection
from lesion_core.catalog.identity import ever_fitted
from lesion_core.catalog.picture_joins import PictureJoins
from lesion_core.encoders.spec import FACTS, FAILURES, SKETCHES
from lesion_core.extraction.specs import Specs
from lesion_core.extraction.trained import ARTIFACT, all_trained
from lesion_core.pipeline.upkeep.erase import rewrite
from lesion_core.pipeline.upkeep.migrate import migrate
from lesion_core.pipeline.upkeep.status import size_of
from lesion_core.recipes.loading import parse_recipe
from lesion_core.store.history import History
from lesion_core.store.layout import CARD
from lesion_core.store.locations import Location
from lesion_core.store.results import ResultSet, array_of
from lesion_core.store.weights import file_name
from lesion_core.store.workspace import Workspace
from lesion_core.use.card import read_card

_GRACE = 24 * 3600  # on object storage, a flow on another machine may still commit its files


def collect_garbage(location: Location) -> dict[str, Any]:
    """Beside a running flow this only merges, since the flow may be about to refer to anything."""
    workspace = Workspace(location)
    before = size_of(workspace)
    with workspace.exclusive("gc"), workspace.exclusive(wait=False) as idle:
        collection = Collection(workspace)
        if idle:
            migrate(workspace, collection.listing.files)
        present = {file.content for file in collection.listing.files}
        # Without a list of files, nothing says which rows are wanted.
        pruning = idle and bool(present or not collection.setup.sources)
        removed = _remove_unreferenced(collection) if pruning else 0
        merged = rows = 0
        # A copy of a deleted training image must still be known for one.
        recognised = present | ever_fitted(workspace)
        joins = PictureJoins(workspace)
        if pruning and (dropped_now := joins.searched.keys() - recognised):
            # If one comes back, it must meet the pictures that came meanwhile.
            joins.searched = {c: n for c, n in joins.searched.items() if c not in dropped_now}
            joins.save()
        for key in (workspace / "results").names():
            kept = recognised if key in (FACTS, SKETCHES) else present
            results = ResultSet(workspace.results(key))
            parts, dropped = rewrite(results, kept.__contains__ if pruning else lambda _: True)
            merged, rows = merged + parts, rows + dropped
    return {
        "merged_parts": merged,
        "removed_rows": rows,
        "removed_files": removed,
        "freed_bytes": max(0, before - size_of(workspace)),
        "flow_running": not idle,
    }


def _remove_unreferenced(collection: Collection) -> int:
    workspace, setup = collection.workspace, collection.setup
    files = workspace.tree()
    history, keys, weights = History(workspace), {FACTS, SKETCHES, FAILURES}, set()
    if setup.recipe:
        specs = Specs(workspace, parse_recipe(setup.recipe), setup.weights, bool(setup.masks))
        keys |= {*specs.feature_keys(), *(spec.key for spec in specs.extraction().outlines)}
    weights |= set(map(file_name, setup.weights.values()))
    for name in workspace.models.names():
        if f"models/{name}/{CARD}" in files:
            uses = read_card(workspace.models / name).uses
            fits_too = name in (history.current, history.newest)
            keys |= {key for key in uses if fits_too or "-" in key}
    for result in all_trained(workspace).values():  # these stay pinned
        weights |= {file_name(network.weights) for network in result.networks}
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
        if path.endswith(".tmp"):
            return True
        if top == "results":
            return below[0] not in keys or (
                below[1] == "values" and (below[0], below[2]) not in committed
            )
        if top == "artifacts" and below[0] != ARTIFACT:
            # A fit since the newest model belongs to a training run that is yet to finish.
            return below[1] not in keys and _age(files[path]) > trained
        return top == "weights" and below[0] not in weights and not learning

    garbage = sorted(filter(is_garbage, files), key=lambda path: "/rows/" not in path)
    for path in garbage:
        workspace.remove(path)
    if workspace.local:
        workspace.remove_empty_folders()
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
