"""Bringing a workspace of an earlier format up to the current one.

Commands that only read take an old workspace as it is. Those that write call `migrate` while they
hold its lock. Every step can be repeated, so an interrupted migration is finished by the next.
"""

import logging
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from lesion_core.catalog.listing import File
from lesion_core.encoders.spec import FACTS, SKETCHES
from lesion_core.errors import LesionError, NewerFormat, UnreadableFile, UnreadableImage
from lesion_core.machine.limits import cores
from lesion_core.machine.processes import map_ahead
from lesion_core.store import disk
from lesion_core.store.layout import MARKER
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import FORMAT, Workspace, read_versioned

log = logging.getLogger(__name__)
_PART_ROWS = 512


def migrate(workspace: Workspace, files: Sequence[File]) -> None:
    """`files` are the workspace's images. Those that are out of reach wait for a later call."""
    workspace.marker = read_versioned(workspace, MARKER, "workspace")  # now that the lock is held
    if workspace.marker["format"] == 1:
        log.info("Upgrading %s to format %d. Each image is read once.", workspace.url, FORMAT)
        # The number comes first, so that an earlier release keeps out from now on.
        workspace.mark({"format": FORMAT, "pending": list(_STEPS)})
    for name in workspace.marker.get("pending", []):
        if _STEPS[name](workspace, files):
            left = [other for other in workspace.marker["pending"] if other != name]
            workspace.mark(workspace.marker | {"pending": left})


def _close_to_others(workspace: Workspace, _files: Sequence[File]) -> bool:
    if workspace.local:
        files = list(map(PurePosixPath, workspace.tree()))
        for path in {*files, *(folder for file in files for folder in file.parents)}:
            disk.close_to_others(workspace.path(str(path)))
    return True


def _examine_images(workspace: Workspace, files: Sequence[File]) -> bool:
    """Sketch each image, and add its `detail` to its facts. Format 1 ignored colour profiles and
    stated bit depths, so the results of the images that have one are withdrawn."""
    from lesion_core.extraction.compute import ImageCache
    from lesion_core.extraction.tables import schema_of, write_results
    from lesion_core.imaging.decode import is_converted
    from lesion_core.pipeline.upkeep.erase import erase_results

    facts, by_content = ResultSet(workspace.results(FACTS)), {file.content: file for file in files}
    rows = facts.by_content()
    todo = [content for content, row in rows.items() if row.get("detail") is None]

    def examine(content: str) -> tuple[str, dict[str, Any] | None]:
        """The new facts: none if the results are outdated, and empty if it cannot be told."""
        cache = ImageCache(by_content[content])
        try:
            if is_converted(cache.data):
                return content, None
            return content, cache.facts() | {"sketch": cache.sketch()}
        except UnreadableImage:
            return content, None
        except UnreadableFile:
            return content, {}

    present = [content for content in todo if content in by_content]
    found: dict[str, dict[str, Any] | None] = {}
    for start in range(0, len(present), _PART_ROWS):
        part = dict(map_ahead(examine, present[start : start + _PART_ROWS], cores(), 4 * cores()))
        if sketches := {(content, 0): new.pop("sketch") for content, new in part.items() if new}:
            write_results(workspace, SKETCHES, list(sketches), list(sketches.values()))
        found |= part
    if outdated := {content for content, new in found.items() if new is None}:
        log.info("%d images now decode differently, and are computed again.", len(outdated))
        workspace.mark(workspace.marker | {"revision": workspace.marker.get("revision", 0) + 1})
        erase_results(workspace, outdated)
        facts.refresh()
    for record, table in facts.parts().items():
        contents = table["content"].to_pylist()
        if any(map(found.get, contents)):
            updated = [rows[content] | (found.get(content) or {}) for content in contents]
            facts.write(pa.Table.from_pylist(updated, schema_of(FACTS)), durable=True)
            facts.discard(record)
    return all(found.get(content, {}) != {} for content in todo)


def _rewrite_models(workspace: Workspace, _files: Sequence[File]) -> bool:
    """Move the hashes of lesion ids, which can be guessed, out of each model."""
    from lesion_core.catalog.collection import Collection
    from lesion_core.use.model import Model, detail_limit, save_model

    facts, collection = ResultSet(workspace.results(FACTS)).by_content(), Collection(workspace)
    files = collection.everything.files + collection.departed.read()
    contents = {*facts, *collection.setup.withdrawn, *(file.content for file in files)}
    for name in workspace.models.names():
        try:
            model = Model(workspace.models.url_of(name))
        except NewerFormat:
            raise
        except LesionError:
            continue  # `verify` reports it
        parameters, ids = model.parameters, None
        if model.card.format == 1:
            # The two kinds of hash look alike, so the model keeps only those of known images.
            ids, pictures = model.seen, {}
            for role, seen in parameters.seen.items():
                is_image = [key in contents for key in ids.keys[role]]
                pictures[role] = seen.replace(contents=seen.contents[is_image])
            limit = detail_limit(filter(None, map(facts.get, ids.keys["train"])))
            parameters = parameters.replace(seen=pictures, least_detail=limit)
        save_model(workspace, name, model.card, parameters, ids)
    return True


_STEPS = {"permissions": _close_to_others, "images": _examine_images, "models": _rewrite_models}
