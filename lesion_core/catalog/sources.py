"""Find and read the pictures in a source: a folder, a zip or one file, local or remote."""

import os
import posixpath
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lesion_core.catalog import archives
from lesion_core.catalog.vocabulary import IMAGE_SUFFIXES
from lesion_core.errors import LesionError, UnreadableFile
from lesion_core.store.folder import Folder
from lesion_core.store.layout import MARKER, is_own
from lesion_core.store.locations import file_system, read_file
from lesion_core.store.workspace import Workspace

PNG_MARK = b"tEXtLesionflow\0"  # begins the last chunk but one of each picture that we write
MAX_BYTES = 512 << 20
MASK_SUFFIX = re.compile(r"_(segmentation|mask)$", re.IGNORECASE)
_READ_ERRORS = (OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
_SUFFIXES = tuple(IMAGE_SUFFIXES)
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|@eaDir/)")
_MASK = re.compile(r"_(segmentation|mask|attribute_\w+)\.\w+$|(^|/)masks/")
_SUPERPIXELS = re.compile(r"_superpixels\.\w+$")
_REGION = re.compile(r"(|.*?/)roi/(.*)_roi\.png")


class Entry(NamedTuple):
    path: str  # below the source; empty if the source is the file
    size: int
    stamp: str  # changes whenever the bytes may have


@dataclass
class Scan:
    """What a source holds. Paths are below the source."""

    pictures: list[Entry] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # files of other kinds
    unreachable: dict[str, str] = field(default_factory=dict)  # why a folder or link is unreadable
    mounts: set[str] = field(default_factory=set)  # subfolders on another disk
    links: set[str] = field(default_factory=set)  # subfolders that are links
    empty: set[str] = field(default_factory=set)  # subfolders with nothing in them

    @property
    def is_empty(self) -> bool:
        """Whether it has no pictures. Even an unmounted mount point may hold other files."""
        return not self.pictures and not self.unreachable


def is_zip(source: str) -> bool:
    return source.lower().endswith(".zip")


def is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def url_of(source: str, path: str) -> str:
    return f"{source}/{path}" if path else source


def scan(source: str, *, masks: bool = False) -> Scan:
    """List a source's pictures. Files named like masks are skipped, unless `masks` is set."""
    found = Scan()
    entries = sorted(_entries(source, found))
    paths = {entry.path for entry in entries}
    for entry in entries:
        name = (entry.path or posixpath.basename(source)).lower()
        region = name.endswith("_roi.png") and _REGION.fullmatch(entry.path)
        if entry.path and _HIDDEN.search(entry.path):
            found.skipped["hidden"] += 1
        elif entry.path and not is_picture(name):
            found.skipped["not an image"] += 1
        elif _SUPERPIXELS.search(name):
            found.skipped["superpixel map"] += 1
        elif region and (
            f"{region[1]}{region[2]}_segmentation.png" in paths or _is_ours(source, entry)
        ):
            found.skipped["lesion region"] += 1  # from `lesion segment --roi`
        elif not masks and _MASK.search(name):
            found.skipped["mask"] += 1
        else:
            found.pictures.append(entry)
    return found


def read(source: str, path: str) -> bytes:
    """Read a file of a source, or raise `UnreadableFile`."""
    try:
        if path and is_zip(source):
            fs, inner = file_system(source)
            return archives.open_zip(source, _stamp(fs.info(inner))).read(path)
        return read_file(url_of(source, path))
    except _READ_ERRORS as error:
        raise UnreadableFile(url_of(source, path), _cause(error)) from error


def has_changed(source: str, entry: Entry) -> bool:
    """Whether a local file changed since it was listed. Objects and zip members are atomic."""
    if "://" in source or is_zip(source):
        return False
    try:
        return _local_entry(entry.path, os.stat(url_of(source, entry.path))) != entry
    except FileNotFoundError:
        return True


def was_deleted(url: str) -> bool:
    """Whether a file is gone while others remain in its folder, unlike on an unmounted disk."""
    parent, name = posixpath.split(url)
    return bool(others := Folder(parent).names()) and name not in others


def _is_ours(source: str, entry: Entry) -> bool:
    """Whether a PNG file ends with Lesionflow's mark."""
    fs, path = file_system(url_of(source, entry.path))
    with suppress(OSError):
        return PNG_MARK in fs.cat_file(path, start=max(0, entry.size - 80))
    return False


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"


def _stamp(info: dict[str, Any]) -> str:
    return f"{info['size']}:{info.get('ETag') or info.get('mtime') or info.get('created')}"


def _local_entry(path: str, stat: os.stat_result) -> Entry:
    # The change time also catches a copy that keeps the size and the modification time.
    return Entry(path, stat.st_size, f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}")


def _entries(source: str, found: Scan) -> Iterator[Entry]:
    fs, path = file_system(source)
    info = fs.info(path)
    if is_zip(source):
        try:
            members = archives.open_zip(source, _stamp(info)).members.values()
        except zipfile.BadZipFile:
            raise LesionError(f"{source} is not a complete zip. Download it again.") from None
        for member in members:
            yield Entry(member.filename, member.file_size, f"{member.file_size}:{member.CRC}")
    elif "://" not in source and info["type"] != "directory" and not fs.isdir(path):
        yield _local_entry("", os.stat(path))
    elif "://" not in source:
        yield from _walk(source, "", [os.stat(source)], found)
    elif info["type"] == "directory":
        for name, details in Folder(source).tree().items():
            yield Entry(name, details["size"], _stamp(details))
    else:
        yield Entry("", info["size"], _stamp(info))


def _walk(folder: str, prefix: str, above: list[os.stat_result], found: Scan) -> Iterator[Entry]:
    """Like `os.walk`, but follow links without looping, and record what cannot be read."""
    with os.scandir(folder) as listed:
        children = list(listed)
    if prefix and not children:
        found.empty.add(prefix[:-1])
    if any(child.name == MARKER for child in children) and _is_workspace(folder):
        children = [child for child in children if not is_own(child.name)]
    for child in children:
        path = prefix + child.name
        try:
            if not child.is_dir():
                stat = child.stat()
                yield from [_local_entry(path, stat)] if child.is_file() else []
            elif not child.name.startswith(".") and child.name != "lost+found":
                stat = child.stat()
                if child.is_symlink():
                    found.links.add(path)
                elif stat.st_dev != above[-1].st_dev:
                    found.mounts.add(path)
                if any(os.path.samestat(stat, outer) for outer in above):
                    found.skipped["link to a folder above it"] += 1
                else:
                    yield from _walk(child.path, f"{path}/", [*above, stat], found)
        except OSError as error:
            renamed = isinstance(error, FileNotFoundError) and not child.is_symlink()
            if not renamed and not _HIDDEN.search(path):
                kind = "the link cannot be followed" if child.is_symlink() else "it cannot be read"
                found.unreachable[path] = f"{kind}: {_cause(error)}"


def _is_workspace(folder: str) -> bool:
    # The marker is not enough: editors and build tools write a workspace.json too.
    try:
        return Workspace(folder).exists("state/setup")
    except (LesionError, OSError):
        return False
