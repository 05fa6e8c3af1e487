"""The image files of some sources, each with the hash of its content."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from lesion_core.catalog import sources
from lesion_core.errors import LesionError, UnreadableFile
from lesion_core.machine.limits import cores
from lesion_core.store.keys import checksum
from lesion_core.store.locations import Location, absolute, exists


class File(NamedTuple):
    source: str
    path: str
    stamp: str
    content: str

    @property
    def url(self) -> str:
        return sources.url_of(self.source, self.path)

    @property
    def name(self) -> str:
        """The path below the source, or the file's name where the source is the file."""
        return self.path or posixpath.basename(self.source)

    @property
    def folder(self) -> str:
        """The source, or its parent where the source is the file."""
        return self.source if self.path else posixpath.dirname(self.source)


class Failure(NamedTuple):
    path: str
    reason: str


@dataclass
class Listing:
    files: list[File] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    unreachable: dict[str, str] = field(default_factory=dict)  # failures that may be temporary
    scans: dict[str, sources.Scan] = field(default_factory=dict)  # by source


def existing(locations: Iterable[Location]) -> list[str]:
    urls = list(dict.fromkeys(map(absolute, locations)))
    for url in urls:
        if not exists(url):
            raise LesionError(
                f"{url} does not exist. Check the path, and that its disk is mounted."
            )
    return urls


def list_files(urls: Sequence[str], known: Iterable[File] = ()) -> Listing:
    """List and hash the images in sources. `known` files with unchanged stamps are not read."""
    contents = {(file.source, file.path, file.stamp): file.content for file in known}
    listing, found = Listing(), dict[str, tuple[str, sources.Entry]]()
    for source in urls:
        scan = listing.scans[source] = sources.scan(source)
        listing.skipped += scan.skipped
        for path, reason in scan.unreachable.items():
            listing.unreachable[_printable(sources.url_of(source, path))] = reason
        for entry in scan.pictures:  # a file inside two sources is still one file
            found.setdefault(sources.url_of(source, entry.path), (source, entry))
    unread = []
    for source, entry in found.values():
        if content := contents.get((source, entry.path, entry.stamp)):
            listing.files.append(File(source, entry.path, entry.stamp, content))
        else:
            unread.append((source, entry))
    remote = any("://" in source for source in urls)
    with ThreadPoolExecutor(32 if remote else min(cores(), 8)) as pool:
        batches = (unread[start : start + 16] for start in range(0, len(unread), 16))
        for batch in pool.map(lambda pairs: [_hash(*pair) for pair in pairs], batches):
            listing.files += [result for result in batch if isinstance(result, File)]
            listing.failed += [result for result in batch if isinstance(result, Failure)]
            for error in (result for result in batch if isinstance(result, UnreadableFile)):
                listing.unreachable[error.url] = f"it cannot be read: {error.cause}"
    listing.failed += map(Failure._make, listing.unreachable.items())
    listing.files.sort()
    return listing


def _hash(source: str, entry: sources.Entry) -> File | Failure | UnreadableFile:
    url = sources.url_of(source, entry.path)
    if _printable(url) != url:
        return Failure(_printable(url), "its name is not valid UTF-8: rename it")
    if entry.size > sources.MAX_BYTES:
        return Failure(url, f"the file is over the limit of {sources.MAX_BYTES >> 20} MB")
    try:
        content = checksum(sources.read(source, entry.path))
    except UnreadableFile as error:
        return error
    if sources.has_changed(source, entry):
        return Failure(url, "it changed while it was read")
    return File(source, entry.path, entry.stamp, content)


def _printable(url: str) -> str:
    return url.encode(errors="replace").decode()


def ids_of(files: Sequence[File]) -> list[str]:
    """Name each file by its stem, with as much of its path as tells different pictures apart."""
    namers: list[Callable[[File], str]] = [
        lambda file: posixpath.splitext(posixpath.basename(file.name))[0],
        lambda file: posixpath.splitext(file.name)[0],
        lambda file: posixpath.splitext(_with_folder(file))[0],
        lambda file: file.name,
        _with_folder,
        lambda file: file.url,
    ]
    ids, taken, todo = [""] * len(files), set[str](), list(range(len(files)))
    for namer in namers:
        sharing = defaultdict(list)
        for index in todo:
            sharing[namer(files[index])].append(index)
        todo = []
        for name, indices in sharing.items():
            if name in taken or len({files[index].content for index in indices}) > 1:
                todo += indices
                continue
            taken.add(name)
            for index in indices:
                ids[index] = name
    return ids


def _with_folder(file: File) -> str:
    return f"{posixpath.basename(file.folder)}/{file.name}"
