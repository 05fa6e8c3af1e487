"""Checks of everything that a run depends on. Each failure says how to fix it."""

import os
import shutil
import uuid
from collections.abc import Callable
from typing import Any

from lesion_core.catalog.collection import Collection
from lesion_core.encoders.weights import locate, resolve
from lesion_core.errors import LesionError, describe
from lesion_core.machine.folders import cache_folder
from lesion_core.machine.gpus import gpu_faults, gpus
from lesion_core.machine.limits import cores, memory
from lesion_core.recipes.encoder_names import SMALL_CNN, short_name
from lesion_core.recipes.loading import Changes, parse_recipe
from lesion_core.store.folder import Folder
from lesion_core.store.layout import MARKER
from lesion_core.store.locations import Location
from lesion_core.store.setup import Setup, StoredSetup
from lesion_core.store.workspace import Workspace
from lesion_tasks import worker
from lesion_tasks.cluster import Cluster
from lesion_tasks.compute import Compute
from lesion_tasks.server import connected, server

_LOW_SPACE = 2e9


def examine(location: Location | None, recipe: str | None, compute: Compute) -> dict[str, Any]:
    checks: dict[str, Callable[[], str]] = {
        "server": _server,
        "cluster": lambda: _cluster(location, compute),
        "storage": lambda: _storage(location),
        "weights": lambda: _weights(location, recipe),
        "devices": _devices,
    }
    found = []
    for name, examine_one in checks.items():
        try:
            found.append({"name": name, "ok": True, "detail": examine_one()})
        except Exception as error:  # one fault must not hide the others
            found.append({"name": name, "ok": False, "detail": describe(error)})
    return {"ok": all(check["ok"] for check in found), "checks": found}


def _workspace(location: Location | None) -> Workspace | None:
    return Workspace(location) if location and Folder(location).exists(MARKER) else None


def _server() -> str:
    with server() as running, connected(running):
        return "a private server starts on loopback" if running.log else f"{running.shown} answers"


def _cluster(location: Location | None, compute: Compute) -> str:
    locations = []
    if workspace := _workspace(location):
        collection = Collection(workspace)
        sources = (collection.find(place) or place.url for place in collection.setup.sources[:20])
        locations = [workspace.url_of(MARKER), *sources]
    with Cluster(compute, locations, most=1) as cluster:
        cluster.map(_ping, [()])
        if cluster.expected is None:
            return "local workers start"
        try:
            workers = cluster.client.run(worker.examine, cluster.expected)
        except ImportError as error:
            raise LesionError(f"Install Lesionflow on every worker: {error}.") from error
        return f"the versions{' and the data' * bool(locations)} match on {len(workers)} worker(s)"


def _ping(threads: int) -> int:
    return threads


def _storage(location: Location | None) -> str:
    folders = [Folder(cache_folder())]
    if location:
        if not (workspace := _workspace(location)):
            raise LesionError(f"{location} is not a workspace yet: `lesion run IMAGES` makes one.")
        folders.append(workspace)
        collection = Collection(workspace)
        places = collection.setup.sources + collection.setup.tables
        if missing := [place.url for place in places if not collection.find(place)]:
            raise LesionError(
                f"{missing[0]} is missing. Mount it, or drop it with `lesion forget`."
            )
    for folder in folders:
        try:
            folder.write(name := f".{uuid.uuid4().hex}.tmp", b"")
            folder.remove(name)
        except OSError as error:
            raise LesionError(
                f"Cannot write to {folder.url} ({error}). Check its rights."
            ) from error
        if folder.local and (free := shutil.disk_usage(folder.root).free) < _LOW_SPACE:
            raise LesionError(
                f"{folder.url} has only {free / 1e9:.1f} GB free. Free some, run `lesion gc`, or "
                "set LESION_CACHE to move the cache."
            )
    return " and ".join(folder.url for folder in folders) + " can be written"


def _weights(location: Location | None, recipe: str | None) -> str:
    setup = StoredSetup(workspace).value if (workspace := _workspace(location)) else Setup()
    features = parse_recipe(Changes(recipe).apply(setup.recipe)).features
    names = sorted({settings.encoder for settings in features.values()} - {SMALL_CNN})
    search_paths = [Folder(location).url_of("weights")] if location else []
    for name in names:
        locate(resolve(name, setup.weights.get(name), search_paths), search_paths)
    return f"{', '.join(map(short_name, names)) or 'none needed'}: present and intact"


def _devices() -> str:
    if faults := gpu_faults():
        raise LesionError(" ".join(faults.values()))
    hidden = " (CUDA_VISIBLE_DEVICES is set)" * ("CUDA_VISIBLE_DEVICES" in os.environ)
    if shutil.which("nvidia-smi") and not gpus() and not hidden:
        hidden = " (nvidia-smi lists none: if there is one, run that to see why)"
    return f"{cores()} cores, {memory() / 1e9:.1f} GB of memory and {len(gpus())} GPUs{hidden}"
