"""A workspace's collection as it is now: what it remembers, with what a command adds."""

import itertools
import logging
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from lesion_core.catalog import frames, sources
from lesion_core.catalog.listing import File, Listing, existing, list_files
from lesion_core.errors import LesionError
from lesion_core.store.formats import from_parquet, to_parquet
from lesion_core.store.keys import checksum
from lesion_core.store.locations import Location, exists, file_system, read_file
from lesion_core.store.setup import Frame, Place, StoredSetup
from lesion_core.store.workspace import Workspace

log = logging.getLogger(__name__)
_SCHEMA = pa.schema([(name, pa.string()) for name in File._fields])
_FEWEST_EMPTIED = 5  # images that a folder must have lost to be taken for a mount point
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
        self.tables: dict[str, bytes] = {}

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
        """Look at every source, old and new. What is out of reach is never taken as deleted."""
        urls = existing(named)
        places, missing = {}, []
        for place, url in self._find_sources(urls):
            if url:
                places[url] = place
            elif not _is_deleted_image(place.url):
                missing.append(place)
        new = [url for url in urls if url not in places]
        if not places and not new and not missing:
            raise LesionError(f"{self.workspace.url} has no images yet. Name a folder of images.")
        earlier = self._files_at(places)
        listing = self.everything = list_files([*places, *new], earlier)
        had_files = {file.source for file in earlier}
        # An unmounted disk leaves its empty mount point behind.
        missing += [places.pop(url) for url in had_files if listing.scans[url].is_empty]
        found = {file.content for file in listing.files}
        for place in missing:
            known = [file.content in found for file in self._saved if file.source == place.url]
            if not new or sum(known) < _MOVED_SHARE * len(known):
                copied = exists(place.url) and place.url not in listing.scans
                url = place.candidates(self.workspace)[0] if copied else place.url
                raise LesionError(
                    f"The source {url} is missing or empty. Mount it, name its place, or drop it "
                    f"with `lesion forget {url} -w {self.workspace.url}`."
                )
            log.info("The images of %s have moved.", place.url)
        if away := _out_of_reach(earlier, listing, places):
            gap, reason = next(iter(away.values()))
            raise LesionError(
                f"{len(away):,} of the workspace's images are out of reach, and are not taken as "
                f"deleted. {gap}: {reason}. Mend that, or withdraw them with "
                f"`lesion forget {gap} -w {self.workspace.url}`."
            )
        if not listing.files and not listing.failed:
            raise LesionError(f"There are no images in {', '.join([*places, *new])}.")
        self.setup.sources = [
            self._anchored(url, mounts=sorted(listing.scans[url].mounts)) for url in [*places, *new]
        ]

    def update_known(self) -> None:
        """For work on stored features: follow renames and deletions, but take in nothing new.
        No source is needed, so images that are out of reach keep their rows."""
        located = self._find_sources()
        places = {url: place for place, url in located if url}
        earlier = self._files_at(places)
        listing = list_files(list(places), earlier)
        places = {url: place for url, place in places.items() if not listing.scans[url].is_empty}
        away = {
            place.url
            for place, url in located
            if url not in places and not _is_deleted_image(place.url)
        }
        known = {file.content for file in self._saved}
        files = [file for file in listing.files if file.content in known]
        files += [file for file in self._saved if file.source in away]
        self.everything = Listing(sorted([*files, *_out_of_reach(earlier, listing, places)]))
        self.setup.sources = [
            self._anchored(url, mounts=place.mounts) if url and url in places else place
            for place, url in located
        ]

    def _find_sources(self, named: Sequence[str] = ()) -> list[tuple[Place, str | None]]:
        """Where each source is now, if anywhere. Tables and masks get their present URLs.

        A copied project reads its own files and never the original's. The project is taken to reach
        as many folders above the workspace as any source or table that was copied along with it.
        """
        setup, reach = self.setup, -1
        for place in setup.sources + setup.tables:
            urls = place.candidates(self.workspace)
            if urls[1:] and all(map(exists, urls)) and self._was_copied(place, urls[0], named):
                log.info("The workspace is a copy: it reads %s in place of %s.", *urls)
                reach = max(reach, place.levels_up)

        def locate(place: Place) -> str:
            urls = place.candidates(self.workspace)
            inside = place.levels_up <= reach and place.url not in named
            if inside and not exists(urls[0]) and exists(place.url):
                log.warning("The copy has no %s. To go on using %s, name it once.", *urls)
            return urls[0] if inside else next(filter(exists, reversed(urls)), place.url)

        for kind in (setup.tables, setup.masks):
            kind[:] = [
                self._anchored(url, checksum=place.checksum)
                if url != place.url or exists(url)
                else place
                for place, url in zip(kind, map(locate, kind), strict=True)
            ]
        urls = list(map(locate, setup.sources))
        return [
            (p, url if exists(url) else None) for p, url in zip(setup.sources, urls, strict=True)
        ]

    def _was_copied(self, place: Place, beside: str, named: Sequence[str]) -> bool:
        """A workspace may also have been moved alone, next to other files of the same names."""
        if place in self.setup.tables:
            from lesion_core.catalog.tables import read_table

            with suppress(LesionError):
                ours, theirs = (
                    set(read_table(table_bytes(u), u).rows["key"]) for u in (place.url, beside)
                )
                return len(ours & theirs) >= min(len(ours), len(theirs)) / 2
            return False
        if beside in named or place.url in named:
            return beside in named
        known = {(f.path, f.stamp.partition(":")[0]) for f in self._saved if f.source == place.url}
        there = {(entry.path, str(entry.size)) for entry in sources.scan(beside).pictures}
        if len(known & there) < len(known) / 2:
            raise LesionError(
                f"The workspace has moved, and {beside} has few of the images that it read from "
                f"{place.url}. Name the right one once, with `lesion run FOLDER`."
            )
        return True

    def _files_at(self, places: Mapping[str, Place]) -> list[File]:
        """The remembered files of these sources, under the sources' present URLs."""
        urls = {place.url: url for url, place in places.items()}
        return [f._replace(source=urls[f.source]) for f in self._saved if f.source in urls]

    def _anchored(self, url: str, **fields: Any) -> Place:
        return Place.of(url, self.workspace).model_copy(update=fields)

    def add_masks(self, named: Sequence[Location]) -> None:
        if urls := existing(named):
            kept = [url for place in self.setup.masks if (url := self.find(place))]
            self.setup.masks = [Place.of(url, self.workspace) for url in dict.fromkeys(kept + urls)]

    def read_tables(self, named: Sequence[Location] = (), new_frames: Sequence[Frame] = ()) -> None:
        """Fill `tables` with the bytes of every table, old and new."""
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
        self.setup.tables = [self._anchored(url, checksum=sums[url]) for url in urls]
        self.setup.frames = frames.with_newer(self.setup.frames, new_frames)
        self.tables = tables | frames.named(self.setup.frames)

    def find(self, place: Place) -> str | None:
        return next(filter(exists, place.candidates(self.workspace)), None)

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
    """For a source that is one image."""
    return sources.is_picture(url) and sources.was_deleted(url)


def _out_of_reach(
    earlier: Sequence[File], listing: Listing, places: Mapping[str, Place]
) -> dict[File, tuple[str, str]]:
    """The files that are absent only because they, or a folder above them, cannot be read now;
    each with that place and the reason."""
    gaps = dict(listing.unreachable)
    for url, place in places.items():
        scan = listing.scans[url]
        lost = (
            Counter(file.path.rpartition("/")[0] for file in earlier if file.source == url)
            if scan.empty
            else {}
        )
        for path in scan.empty:  # it may be a mount point that was never seen as one
            if (
                sum(n for below, n in lost.items() if f"{below}/".startswith(f"{path}/"))
                >= _FEWEST_EMPTIED
            ):
                gaps[sources.url_of(url, path)] = (
                    "it is empty. If you emptied it, remove the folder too"
                )
        for path in scan.links | scan.mounts | set(place.mounts):
            if not any(entry.path.startswith(f"{path}/") for entry in scan.pictures):
                gaps.setdefault(sources.url_of(url, path), "its disk is away, or it has no images")
    found, away = {file.content for file in listing.files}, {}
    for file in earlier if gaps else ():
        if file.source in places and file.content not in found:
            above = itertools.accumulate(file.url.split("/"), "{}/{}".format)
            if gap := next((url for url in above if url in gaps), None):
                away[file] = gap, gaps[gap]
    return away


def table_bytes(url: str) -> bytes:
    fs, path = file_system(url)
    info = fs.info(path)
    if info["type"] == "directory" or info["size"] > sources.MAX_BYTES:
        limit = sources.MAX_BYTES >> 20
        raise LesionError(f"{url} is not a table: give a CSV file of at most {limit} MB.")
    return read_file(url)
