"""Removing a source, a table or a withdrawn image, with all that was derived from it."""

from collections.abc import Sequence
from typing import Any

from lesion_core.catalog.collection import Collection
from lesion_core.catalog.listing import existing, ids_of, list_files
from lesion_core.catalog.vocabulary import match_key
from lesion_core.errors import LesionError
from lesion_core.pipeline.upkeep.erase import erase_results
from lesion_core.pipeline.upkeep.migrate import migrate
from lesion_core.store.locations import Location, absolute
from lesion_core.store.packing import unpack
from lesion_core.store.workspace import Workspace
from lesion_core.use.model import CARD, Model


def forget(location: Location, targets: Sequence[Location]) -> dict[str, Any]:
    """An image stays out even if its file stays or returns. A source may be named again."""
    workspace = Workspace(location)
    with workspace.exclusive("gc"), workspace.exclusive():
        collection = Collection(workspace)
        setup, files = collection.setup, collection.listing.files
        departed = collection.departed.read()
        keys = [
            match_key(name) for name in ids_of(files) + [ids_of([file])[0] for file in departed]
        ]
        below_sources = tuple({f"{file.source}/" for file in files + departed})
        places, withdrawn = set(), set()
        for target in map(str, targets):
            url, key = absolute(target), match_key(target)
            own = {place.url for place in setup.places if url in place.candidates(workspace)}
            # A folder above a source, such as `.`, is more likely a slip than a wish to lose all.
            is_subfolder = not own and url.startswith(below_sources)
            inside = {
                file.content
                for file, name in zip(files + departed, keys, strict=True)
                if name == key
                or file.url == url
                or (is_subfolder and file.url.startswith(f"{url}/"))
            }
            if not own and not inside:
                raise LesionError(
                    f"{target} is not a source, a table or an image of {workspace.url}; nothing "
                    "was forgotten. `lesion status` lists the sources."
                )
            places |= own
            withdrawn |= inside
        for kind in (setup.sources, setup.tables, setup.masks):
            kind[:] = [place for place in kind if place.url not in places]
        setup.withdrawn = sorted({*setup.withdrawn, *withdrawn})
        outer = tuple(f"{place.url}/" for place in setup.sources)
        collection.everything.files = [
            file for file in files if file.source not in places or file.url.startswith(outer)
        ]
        kept = {file.content for file in collection.listing.files}
        named_too = {file.content for file in departed if file.source in places} | withdrawn
        gone = ({file.content for file in files} | named_too) - kept
        migrate(workspace, collection.listing.files)
        # Erase first: if this is interrupted, the same command can finish it.
        models, learned = _trained_on(workspace, gone)
        _erase(workspace, gone)
        collection.save(keep_departed=False)
        if departed:
            collection.departed.replace([file for file in departed if file.content not in gone])
        document = workspace.state("summary")
        if summary := document.latest():
            left = {file.url for file in collection.listing.files}
            failed = [failure for failure in summary["failed"] if failure["path"] in left]
            document.replace_json(summary | {"images": len(left), "failed": failed})
    return {"forgotten": len(gone), "dropped": sorted(places), "models": models, "relearn": learned}


def readmit(location: Location, images: Sequence[Location]) -> dict[str, Any]:
    """Undo `forget` for these image files."""
    workspace = Workspace(location)
    with workspace.exclusive():
        collection = Collection(workspace)
        contents = {file.content for file in list_files(existing(images)).files}
        before = collection.setup.withdrawn
        collection.setup.withdrawn = [content for content in before if content not in contents]
        collection.save()
    return {"readmitted": len(before) - len(collection.setup.withdrawn)}


def _trained_on(workspace: Workspace, contents: set[str]) -> tuple[list[str], bool]:
    """The models that saw these images, and whether a pinned learned stage did."""
    ties = [(content,) for content in contents]
    names = [name for name in workspace.models.names() if workspace.models.exists(f"{name}/{CARD}")]
    models = [name for name in names if Model(workspace.models.url_of(name)).has_seen(ties).any()]
    lessons = (
        workspace.artifact("lessons", key) for key in (workspace / "artifacts/lessons").names()
    )
    return models, any(contents & set(unpack(data)["contents"]) for data in filter(None, lessons))


def _erase(workspace: Workspace, contents: set[str]) -> None:
    workspace.remove("state/last")
    if not contents:
        return
    erase_results(workspace, contents)
    # These keep pictures and names.
    workspace.remove("predictions")
    for name in workspace.reports.names():
        workspace.reports.remove(f"{name}/private.html")
