"""A workspace's collection as it is now: what it remembers, with what a command adds."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from lesion_core.catalog import sources
from lesion_core.catalog.listing import File, Listing, existing, list_files
from lesion_core.errors import LesionError
from lesion_core.store.folder import Folder, Location, file_system, read_file
from lesion_core.store.formats import from_parquet, to_parquet
from lesion_core.store.keys import checksum
from lesion_core.store.setup import Place, StoredSetup
from lesion_core.store.workspace import Workspace

log = logging.getLogger(__name__)
_SCHEMA = pa.schema([(name, pa.string()) for name in File._fields])
_MOVED_SHARE = 0.9  # of a missing source's images, found in newly named ones


class FileList:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._document = workspace.state(name, "parquet")

    def read(self) -> list[File]:
        return [
            File(*row)
            for data in self._document.versions()[-1:]
            for row in zip(*from_parquet(data).to_pydict().values(), strict=True)
        ]

    def replace(self, files: Sequence[File]) -> None:
        columns = list(zip(*files, strict=True)) or [()] * len(_SCHEMA)
        self._document.replace(to_parquet(pa.table(list(map(list, columns)), schema=_SCHEMA)))


class Collection:
    """Nothing is remembered until `save`, so a command that fails leaves no bad setting behind."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.stored = StoredSetup(workspace)
        self.setup = self.stored.value
        self._files, self.departed = FileList(workspace, "files"), FileList(workspace, "departed")
        self._saved = self._files.read()
        self.everything = Listing(list(self._saved))

    @property
    def listing(self) -> Listing:
        """The files less the withdrawn ones, which stay out even while they are still on disk."""
        withdrawn = set(self.setup.withdrawn)
        if not withdrawn:
            return self.everything
        files = [file for file in self.everything.files if file.content not in withdrawn]
        skipped = self.everything.skipped.copy()
        skipped["withdrawn"] = len(self.everything.files) - len(files)
        return replace(self.everything, files=files, skipped=+skipped)

    def update(self, named: Sequence[Location] = ()) -> None:
        """Look at every source, old and new."""
        known = defaultdict(list)
        for file in self._saved:
            known[file.source].append(file)
        places, missing = {}, []
        for place in self.setup.sources:
            if url := self.find(place):
                places[url] = known[place.url]
            elif not _is_deleted_image(place.url):
                missing.append(place.url)
        new = [url for url in existing(named) if url not in places]
        places |= {url: [] for url in new}
        if not places and not missing:
            raise LesionError(f"{self.workspace.url} has no images yet. Name a folder of images.")
        earlier = (file._replace(source=url) for url, files in places.items() for file in files)
        self.everything = list_files(list(places), earlier)
        filled = {file.source for file in self.everything.files}
        # An unmounted disk leaves its empty mount point behind.
        missing += [u for u in places if known[u] and u not in filled and not any(sources.scan(u))]
        found = {file.content for file in self.everything.files}
        for url in missing:
            moved = sum(file.content in found for file in known[url])
            if not new or moved < _MOVED_SHARE * len(known[url]):
                raise LesionError(
                    f"The source {url} is missing or empty. Mount it, name its new place, or drop "
                    f"it with `lesion forget {url} -w {self.workspace.url}`."
                )
            log.info("The images of %s have moved.", url)
            places.pop(url, None)
        if not self.everything.files and not self.everything.failed:
            raise LesionError(f"There are no images in {', '.join(places)}.")
        self.setup.sources = [Place.of(url, self.workspace) for url in places]

    def update_known(self) -> None:
        """For work on stored features: follow renames and deletions, but take in nothing new.
        No source is needed, so one that is away keeps its rows."""
        here = {
            place.url: url
            for place in self.setup.sources
            if (url := self.find(place)) and any(sources.scan(url))
        }
        earlier = [
            file._replace(source=here[file.source]) for file in self._saved if file.source in here
        ]
        known = {file.content for file in self._saved}
        files = [
            file for file in list_files(list(here.values()), earlier).files if file.content in known
        ]
        away = {place.url for place in self.setup.sources} - here.keys()
        away = {url for url in away if not _is_deleted_image(url)}
        self.everything = Listing(
            sorted(files + [file for file in self._saved if file.source in away])
        )
        self.setup.sources = [
            Place.of(here[place.url], self.workspace) if place.url in here else place
            for place in self.setup.sources
        ]

    def add_masks(self, named: Sequence[Location]) -> None:
        if urls := existing(named):
            kept = [url for place in self.setup.masks if (url := self.find(place))]
            self.setup.masks = [Place.of(url, self.workspace) for url in dict.fromkeys(kept + urls)]

    def read_tables(self, named: Sequence[Location] = ()) -> dict[str, bytes]:
        """Every table's bytes, by location."""
        found = {place.url: self.find(place) for place in self.setup.tables}
        new = existing(named)
        urls = dict.fromkeys([*filter(None, found.values()), *new])
        tables = {url: table_bytes(url) for url in urls}
        sums = {url: checksum(data) for url, data in tables.items()}
        names = {posixpath.basename(url) for url in new if url not in found}
        for place in self.setup.tables:
            moved = place.checksum in sums.values() or posixpath.basename(place.url) in names
            if not found[place.url] and not moved:
                raise LesionError(
                    f"The table {place.url} is missing. Name its new place, or drop it with "
                    f"`lesion forget {place.url} -w {self.workspace.url}`."
                )
        self.setup.tables = [
            Place.of(url, self.workspace).model_copy(update={"checksum": sums[url]}) for url in urls
        ]
        return tables

    def find(self, place: Place) -> str | None:
        return next(filter(sources.exists, place.candidates(self.workspace)), None)

    def save(self, *, keep_departed: bool = True) -> None:
        """The names of deleted images are kept, so that `forget` can still be asked for them."""
        self.stored.save()
        if (files := self.listing.files) == self._saved:
            return
        present = {file.content for file in files}
        if keep_departed and (gone := [f for f in self._saved if f.content not in present]):
            self.departed.replace(sorted({*self.departed.read(), *gone}))
        self._saved = list(files)
        self._files.replace(self._saved)


def _is_deleted_image(url: str) -> bool:
    """An image that was named by itself is deleted, not unmounted, if its folder has others."""
    if not sources.is_picture(url) or sources.exists(url):
        return False
    return bool(Folder(posixpath.dirname(url)).names())


def table_bytes(url: str) -> bytes:
    fs, path = file_system(url)
    info = fs.info(path)
    if info["type"] == "directory" or info["size"] > sources.MAX_BYTES:
        limit = sources.MAX_BYTES >> 20
        raise LesionError(f"{url} is not a table: give a CSV file of at most {limit} MB.")
    return read_file(url)
