"""Checking every stored byte. What is damaged is withdrawn, so that the next run makes it again."""

import json
from collections.abc import Iterator
from typing import Any

from lesion_core.encoders.weights import locate
from lesion_core.errors import LesionError, NewerFormat
from lesion_core.extraction.trained import ARTIFACT, all_trained
from lesion_core.store.checksummed import is_intact, read_intact
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum
from lesion_core.store.layout import CARD
from lesion_core.store.locations import Location
from lesion_core.store.results import ResultSet, array_of
from lesion_core.store.setup import StoredSetup
from lesion_core.store.weights import Weights, file_name
from lesion_core.store.workspace import Workspace
from lesion_core.use.model import Model

Damage = tuple[str, str]  # where, and what becomes of it


def verify(location: Location) -> dict[str, Any]:
    workspace = Workspace(location)
    checks = (_state, _results, _artifacts, _weights, _models, _reports)
    damaged = [damage for check in checks for damage in check(workspace)]
    if damaged:
        workspace.remove("state/last")
    return {"ok": not damaged, "damaged": [{"path": path, "remedy": how} for path, how in damaged]}


def _broken(folder: Folder, names: list[str]) -> Iterator[str]:
    """The damaged files. They are read one by one, as some are large."""
    for name in names:
        if not name.rpartition("/")[2].startswith("."):
            yield from (n for n, data in folder.read_many([name]).items() if not is_intact(n, data))


def _state(workspace: Workspace) -> Iterator[Damage]:
    state = workspace / "state"
    for name in list(_broken(state, list(state.tree()))):
        parent, _, file = name.rpartition("/")
        twins = [d for n, d in read_intact(state / parent).items() if n[:8] == file[:8]]
        if twins and is_intact(file, twins[0]):
            state.write(name, twins[0])
            yield state.url_of(name), "restored from its second copy"
        elif twins or parent in ("files", "departed", "joins", "last", "summary"):
            state.remove(name)
            yield state.url_of(name), "the next run writes it again"
        else:
            yield state.url_of(name), "both copies are damaged: restore them from a backup"


def _results(workspace: Workspace) -> Iterator[Damage]:
    for key in (workspace / "results").names():
        results = ResultSet(workspace.results(key))
        broken = list(_broken(results.records, results.records.names()))
        lost = [record for record in results.parts() if results.files(record) is None]
        for record in broken + lost:
            if results.records.exists(record):  # else `gc` has just merged it
                where = results.arrays.url_of(array_of(record))
                results.discard(record)
                where = where if record in lost else results.records.url_of(record)
                yield where, "the next run recomputes its rows"


def _artifacts(workspace: Workspace) -> Iterator[Damage]:
    artifacts = workspace / "artifacts"
    for name in _broken(artifacts, list(artifacts.tree())):
        artifacts.remove(name)
        yield artifacts.url_of(name), "it is fitted again when it is next needed"


def _weights(workspace: Workspace) -> Iterator[Damage]:
    known = list(StoredSetup(workspace).value.weights.values())
    results = all_trained(workspace)
    learned = {network.weights: key for key in results for network in results[key].networks}
    by_name = {file_name(weights): weights for weights in [*known, *learned]}
    absent = [name for name in map(file_name, learned) if not workspace.weights.exists(name)]
    for name in [*_broken(workspace.weights, workspace.weights.names()), *absent]:
        workspace.weights.remove(name)
        remedy = "it is fetched or learned again when it is next needed"
        if name in by_name and _restore(by_name[name], workspace.weights):
            remedy = "restored"
        elif by_name.get(name) in learned:
            workspace.remove(f"artifacts/{ARTIFACT}/{learned[by_name[name]]}")
        yield workspace.weights.url_of(name), remedy


def _restore(weights: Weights, folder: Folder, *search_paths: str) -> bool:
    try:
        folder.write(file_name(weights), locate(weights, search_paths).read_bytes())
    except LesionError:
        return False
    return True


def _models(workspace: Workspace) -> Iterator[Damage]:
    for name in workspace.models.names():
        folder = workspace.models / name
        if not folder.exists(CARD):
            continue  # it is still being written, or was found damaged before
        try:
            extraction = Model(folder.url).extraction
        except NewerFormat:
            raise
        except LesionError:
            folder.write(f"{CARD}.damaged", folder.read(CARD))
            folder.remove(CARD)
            yield folder.url, "the next run saves it again if it is the newest; else it is lost"
            continue
        for weights in {encoder.weights for encoder in extraction.encoders}:
            file = file_name(weights)
            if not folder.exists(file) or list(_broken(folder, [file])):
                restored = _restore(weights, folder, workspace.weights.url)
                yield folder.url_of(file), "restored" if restored else "restore it from a backup"


def _reports(workspace: Workspace) -> Iterator[Damage]:
    for name in workspace.reports.names():
        folder = workspace.reports / name
        if not folder.exists("metrics.json"):
            continue
        seals = [file for file in folder.names() if file.startswith("checksums.")]
        lists = [data for file, data in folder.read_many(seals).items() if is_intact(file, data)]
        sums = json.loads(lists[0]) if lists else {}
        found = {file: checksum(data) for file, data in folder.read_many(sums).items()}
        if not sums or found != sums:
            folder.write("metrics.json.damaged", folder.read("metrics.json"))
            folder.remove("metrics.json")
            yield folder.url, "the next run writes it again if it is the newest"
