"""A folder on any fsspec file system, in which files appear whole or not at all."""

import os
import posixpath
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lesion_core.errors import LesionError

Location = str | os.PathLike[str]


def absolute(location: Location) -> str:
    """A location that means the same on every worker, and is safe to log and to store."""
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    url = urlsplit(text)
    if "@" in url.netloc or url.query:
        raise LesionError(
            f"A {url.scheme}:// location holds credentials, which would reach logs and the "
            "workspace. Give them in the environment (AWS_ACCESS_KEY_ID and so on) instead."
        )
    return text.rstrip("/")


def several(locations: Location | Iterable[Location]) -> list[Location]:
    return [locations] if isinstance(locations, str | os.PathLike) else list(locations)


def file_system(url: str) -> tuple[Any, str]:
    if "://" not in url:
        return LocalFileSystem(), url
    try:
        # A cached listing would hide what other processes commit.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise LesionError(f"Cannot open {url}: {error}") from error


def read_file(url: str) -> bytes:
    fs, path = file_system(url)
    return fs.cat_file(path)


def write_file(location: Location, data: bytes) -> None:
    parent, name = posixpath.split(absolute(location))
    Folder(parent).write(name, data)


class Folder:
    def __init__(self, location: Location) -> None:
        self.url = absolute(location)
        self.fs, self.root = file_system(self.url)
        self.local = isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.url_of(name))

    def url_of(self, name: str) -> str:
        return posixpath.join(self.url, name)

    def path(self, name: str = "") -> str:
        return posixpath.join(self.root, name) if name else self.root

    def exists(self, name: str = "") -> bool:
        return self.fs.exists(self.path(name))

    def names(self) -> list[str]:
        """The visible children, sorted. Files still being written are hidden."""
        try:
            paths = self.fs.ls(self.root, detail=False)
        except FileNotFoundError:
            return []
        names = (posixpath.basename(path.rstrip("/")) for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def tree(self) -> dict[str, dict[str, Any]]:
        """Every file below, hidden ones too, by relative path."""
        found = self.fs.find(self.root, detail=True)
        return {path[len(self.root) + 1 :]: info for path, info in found.items()}

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.path(name))

    def read_many(self, names: Iterable[str]) -> dict[str, bytes]:
        """The files that still exist. Object stores fetch them side by side."""
        names = list(names)
        paths = [self.path(name) for name in names]
        nothing = [None] * len(paths)
        found = self.fs.cat_ranges(paths, nothing, nothing, on_error="return") if paths else []
        for data in found:
            if isinstance(data, Exception) and not isinstance(data, FileNotFoundError):
                raise data
        pairs = zip(names, found, strict=True)
        return {name: data for name, data in pairs if isinstance(data, bytes)}

    def write(self, name: str, data: bytes) -> None:
        path = self.path(name)
        if not self.local:  # an object appears whole by itself, and cannot be renamed
            self.fs.pipe_file(path, data)
            return
        parent = posixpath.dirname(path)
        aside = f"{parent}/.{uuid.uuid4().hex}.tmp"
        self.fs.makedirs(parent, exist_ok=True)
        try:
            self.fs.pipe_file(aside, data)
            self.fs.mv(aside, path)
        except BaseException:
            with suppress(OSError):
                self.fs.rm_file(aside)
            raise

    def share(self, source: "Folder", name: str) -> None:
        """Give this folder a file of `source`, at no cost in space where the disk allows."""
        if self.local:
            self.fs.makedirs(self.root, exist_ok=True)
            with suppress(OSError):
                self.fs.link(source.path(name), self.path(name))
                return
        self.write(name, source.read(name))

    def move(self, name: str, to: str) -> None:
        source, target = self.path(name), self.path(to)
        if self.local:
            self.fs.mv(source, target, recursive=True)
            return
        for path in self.fs.find(source):  # `mv` would try to copy the folders, which do not exist
            self.fs.cp_file(path, target + path.removeprefix(source))
        self.remove(name)

    def remove(self, name: str = "") -> None:
        with suppress(FileNotFoundError):
            if self.local:
                self.fs.rm(self.path(name), recursive=True)
            else:  # `rm` would read brackets in a name as a pattern
                for path in self.fs.find(self.path(name)):
                    self.fs.rm_file(path)
