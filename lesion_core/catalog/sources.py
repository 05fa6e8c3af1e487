"""Finding and reading the pictures in a source: a folder, a zip or one file, here or remote."""

import os
import posixpath
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from lesion_core.catalog.vocabulary import IMAGE_SUFFIXES
from lesion_core.errors import LesionError
from lesion_core.store.folder import Folder, file_system, read_file
from lesion_core.store.workspace import MARKER

MAX_BYTES = 512 << 20
READ_ERRORS = (OSError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
MASK_SUFFIX = re.compile(r"_(segmentation|mask)$", re.IGNORECASE)
_SUFFIXES = tuple(IMAGE_SUFFIXES)
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/|@eaDir/)")
_MASK = re.compile(r"_(segmentation|mask|attribute_\w+)\.\w+$|(^|/)masks/")
_SUPERPIXELS = re.compile(r"_superpixels\.\w+$")


class Entry(NamedTuple):
    path: str  # below the source; empty if the source is the file
    size: int
    stamp: str  # changes whenever the bytes may have


def is_zip(source: str) -> bool:
    return source.lower().endswith(".zip")


def is_picture(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def exists(url: str) -> bool:
    fs, path = file_system(url)
    return fs.exists(path)


def url_of(source: str, path: str) -> str:
    return f"{source}/{path}" if path else source


def scan(source: str, *, masks: bool = False) -> tuple[list[Entry], Counter[str]]:
    """The source's pictures, and how many files of each other kind were skipped."""
    pictures, skipped = [], Counter[str]()
    for entry in sorted(_entries(source)):
        name = (entry.path or posixpath.basename(source)).lower()
        if entry.path and _HIDDEN.search(entry.path):
            skipped["hidden"] += 1
        elif entry.path and not is_picture(name):
            skipped["not an image"] += 1
        elif _SUPERPIXELS.search(name):
            skipped["superpixel map"] += 1
        elif not masks and _MASK.search(name):
            skipped["mask"] += 1
        else:
            pictures.append(entry)
    return pictures, skipped


def read(source: str, path: str) -> bytes:
    if path and is_zip(source):
        fs, inner = file_system(source)
        return _archive(source, _stamp(fs.info(inner))).read(path)
    return read_file(url_of(source, path))


def has_changed(source: str, entry: Entry) -> bool:
    """Whether a local file is still being written. Objects and zip members appear whole."""
    if "://" in source or is_zip(source):
        return False
    return _local_entry(entry.path, os.stat(url_of(source, entry.path))) != entry


@lru_cache(maxsize=4)
def _archive(source: str, _stamp: str) -> zipfile.ZipFile:
    fs, path = file_system(source)
    return zipfile.ZipFile(fs.open(path, "rb"))


def _stamp(info: dict[str, Any]) -> str:
    return f"{info['size']}:{info.get('ETag') or info.get('mtime') or info.get('created')}"


def _local_entry(path: str, stat: os.stat_result) -> Entry:
    # The change time also catches a copy that keeps the size and the modification time.
    return Entry(path, stat.st_size, f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}")


def _entries(source: str) -> Iterator[Entry]:
    fs, path = file_system(source)
    info = fs.info(path)
    if is_zip(source):
        try:
            members = _archive(source, _stamp(info)).infolist()
        except zipfile.BadZipFile:
            raise LesionError(f"{source} is not a complete zip. Download it again.") from None
        for member in members:
            if not member.is_dir():
                yield Entry(member.filename, member.file_size, f"{member.file_size}:{member.CRC}")
    elif "://" not in source:
        yield from _walk(source, "", ()) if fs.isdir(path) else [_local_entry("", os.stat(path))]
    elif info["type"] == "directory":
        for name, found in Folder(source).tree().items():
            if name and not name.endswith("/"):
                yield Entry(name, found["size"], _stamp(found))
    else:
        yield Entry("", info["size"], _stamp(info))


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[Entry]:
    """Unlike `os.walk`, this follows links safely, and fails on a folder that it cannot read."""
    real = os.path.realpath(folder)
    with os.scandir(folder) as found:
        children = list(found)
    if real in above or any(child.name == MARKER for child in children):
        return
    for child in children:
        if child.is_dir():
            if not child.name.startswith(".") and child.name != "lost+found":
                yield from _walk(child.path, f"{prefix}{child.name}/", (*above, real))
        elif child.is_file():
            try:
                yield _local_entry(prefix + child.name, child.stat())
            except FileNotFoundError:  # renamed since it was listed
                continue
        elif child.is_symlink():  # its target is gone: reading it will say so
            yield Entry(prefix + child.name, 0, "")
