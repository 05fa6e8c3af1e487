"""Removing a source, a table or a withdrawn image, with all that was derived from it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from lesion_core.catalog import frames
from lesion_core.catalog.collection import Collection
from lesion_core.catalog.identity import copies_of
from lesion_core.catalog.listing import File, existing, ids_of, list_files
from lesion_core.catalog.picture_joins import PictureJoins
from lesion_core.catalog.vocabulary import match_key
from lesion_core.encoders.spec import FACTS
from lesion_core.errors import LesionError
from lesion_core.extraction.trained import all_trained
from lesion_core.pipeline.upkeep.erase import erase_results
from lesion_core.pipeline.upkeep.migrate import migrate
from lesion_core.store.folder import Folder
from lesion_core.store.layout import CARD, PREDICTIONS
from lesion_core.store.locations import Location, absolute
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import Workspace
from lesion_core.use.model import Model
from lesion_core.use.outputs import UNLABELLED, claim_by_content, inputs_of, is_predictions


def forget(location: Location, targets: Sequence[Location]) -> dict[str, Any]:
    """An image stays out even if its file stays or returns. A source may be named again."""
    workspace = Workspace(location)
    with workspace.exclusive("gc"), workspace.exclusive():
        collection = Collection(workspace)
        setup, files, departed = (
            collection.setup,
            collection.listing.files,
            collection.departed.read(),
        )
        ids = ids_of(files) + [ids_of([file])[0] for file in departed]
        known = list(zip(files + departed, map(match_key, ids), strict=True))
        places, withdrawn = set[str](), set[str]()
        for urls, contents in (_meaning(str(target), collection, known) for target in targets):
            places, withdrawn = places | urls, withdrawn | contents
        named, withdrawn = withdrawn, _with_copies(collection, withdrawn)
        drops_table = not places.isdisjoint([frames.NAME, *(place.url for place in setup.tables)])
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
        keys = {
            key
            for file, name in known
            if file.content in gone
            for key in (name, match_key(file.name))
        }
        setup.frames = [] if frames.NAME in places else frames.without_images(setup.frames, keys)
        setup.apart = [pair for pair in setup.apart if gone.isdisjoint(pair)]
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
    split_kept = drops_table and bool((workspace / "state/splits").names())
    result = {"forgotten": len(gone), "dropped": sorted(places), "models": models}
    result["copies"] = [file.url for file in files if file.content in withdrawn - named]
    return result | {"relearn": learned, "split_kept": split_kept}


def _meaning(
    target: str, collection: Collection, known: Sequence[tuple[File, str]]
) -> tuple[set[str], set[str]]:
    """The URLs of the places that a target names, and the contents of the images."""
    workspace, setup = collection.workspace, collection.setup
    url, key = absolute(target), match_key(target)
    places = {place.url for place in setup.places if url in place.candidates(workspace)}
    places |= {frames.NAME} if target == frames.NAME and setup.frames else set()
    for place in setup.sources:  # until its next run, a moved project remembers its old paths
        if url.startswith(f"{(here := place.candidates(workspace)[0])}/"):
            url = place.url + url.removeprefix(here)
    # A folder above a source, such as `.`, is more likely a slip than a wish to lose everything.
    is_subfolder = not places and url.startswith(tuple({f"{file.source}/" for file, _ in known}))
    contents = {
        file.content
        for file, name in known
        if name == key or file.url == url or (is_subfolder and file.url.startswith(f"{url}/"))
    }
    if not places and not contents:
        raise LesionError(
            f"{target} is not a source, a table or an image of {workspace.url}; nothing was "
            "forgotten. `lesion status` lists the sources."
        )
    return places, contents


def _with_copies(collection: Collection, contents: set[str]) -> set[str]:
    """The same photographs under other names must go too, whether or not a run has joined them."""
    if not contents:
        return contents
    from lesion_core.catalog.pairing import search
    from lesion_core.use.grouping import gallery_of

    migrate(workspace := collection.workspace, collection.listing.files)
    facts, apart = ResultSet(workspace.results(FACTS)).by_content(), set(collection.setup.apart)
    joins, searched = PictureJoins(workspace).joins, set[str]()
    gallery = cache(lambda: gallery_of(workspace, facts, None))
    while new := (contents - searched) & facts.keys():
        joins += [join for _, found in search(gallery(), new) for join in found]
        searched, contents = contents, copies_of(contents, (j for j in joins if j[:2] not in apart))
    return contents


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
    """The models that saw these images, and whether a pinned network did."""
    names = [name for name in workspace.models.names() if workspace.models.exists(f"{name}/{CARD}")]
    seen = {name: Model(workspace.models.url_of(name)).seen for name in names}
    learned = any(contents & set(result.contents) for result in all_trained(workspace).values())
    return [name for name in names if seen[name].has_seen(list(contents)).any()], learned


def _erase(workspace: Workspace, contents: set[str]) -> None:
    workspace.remove("state/last")
    if not contents:
        return
    erase_results(workspace, contents)
    # These keep pictures and names.
    claim = claim_by_content(is_predictions, inputs_of((), workspace), overwrite=False)
    Folder(workspace.url, claim).remove(UNLABELLED)
    workspace.remove(PREDICTIONS)
    for name in workspace.reports.names():
        workspace.reports.remove(f"{name}/private.html")
