"""A folder on any fsspec file system, with atomic writes."""

import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from lesion_core.store import disk
from lesion_core.store.guard import Claim, objection, require_writable
from lesion_core.store.locations import Location, absolute, file_system

# For Lesionflow's cache, and for folders that are only read.
_EVERYTHING = Claim(lambda _: True, overwrite=True)


class Folder:
    """A local or remote folder. `claim` says which of its files may be replaced or deleted."""

    def __init__(self, location: Location, claim: Claim = _EVERYTHING) -> None:
        self.url, self.claim = absolute(location), claim
        self.fs, self.root = file_system(self.url)
        self.local = isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.url_of(name), self.claim)

    def url_of(self, name: str) -> str:
        return posixpath.join(self.url, name) if name else self.url

    def path(self, name: str = "") -> str:
        return posixpath.join(self.root, name) if name else self.root

    def exists(self, name: str = "") -> bool:
        return self.fs.exists(self.path(name))

    def names(self) -> list[str]:
        """The visible children, sorted. Files still being written are hidden."""
        try:
            paths = self.fs.ls(self.root, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        # A file lists as itself, and so does the empty object that marks a folder on S3.
        names = {path.rstrip("/")[len(self.root.rstrip("/")) + 1 :] for path in paths}
        return sorted(name for name in names if name and not name.startswith("."))

    def tree(self) -> dict[str, dict[str, Any]]:
        """Every file below, hidden ones too, by relative path."""
        found = self.fs.find(self.root, detail=True)
        below = {path[len(self.root) + 1 :]: info for path, info in found.items()}
        return {name: info for name, info in below.items() if name and not name.endswith("/")}

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.path(name))

    def read_many(self, names: Iterable[str]) -> dict[str, bytes]:
        """Read those of the files that still exist. Object stores fetch them in parallel."""
        names = list(names)
        paths = [self.path(name) for name in names]
        nothing = [None] * len(paths)
        found = self.fs.cat_ranges(paths, nothing, nothing, on_error="return") if paths else []
        for data in found:
            absent = isinstance(data, FileNotFoundError | NotADirectoryError)
            if isinstance(data, Exception) and not absent:
                raise data
        pairs = zip(names, found, strict=True)
        return {name: data for name, data in pairs if isinstance(data, bytes)}

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Write atomically. Turn `durable` off only for a new file that can be computed again."""
        require_writable(self.url_of(name), self.claim)
        if self.local:
            disk.write(self.path(name), data, durable=durable)
        else:  # object stores write atomically
            self.fs.pipe_file(self.path(name), data)

    def share(self, source: "Folder", name: str) -> None:
        """Hard-link a file of `source` into this folder, or copy it if that is impossible."""
        if self.local:
            disk.make_folders(self.root)
            with suppress(OSError):
                os.link(source.path(name), self.path(name))
                return
        self.write(name, source.read(name))

    def require_replaceable(self, name: str) -> list[str]:
        """Raise unless the claim covers this file or folder. Return the files below a folder."""
        target = self / name
        is_folder = self.fs.isdir(target.root)
        below = list(target.tree()) if is_folder else []
        for path in below if is_folder else [""]:
            require_writable(target.url_of(path), self.claim)
        return below

    def replace(self, hidden: str, name: str) -> None:
        """Move the finished file or folder `hidden` to `name`, and only then delete the old one."""
        source, target = self / hidden, self / name
        new, old = source.tree(), self.require_replaceable(name)
        if not self.local:  # objects cannot be renamed
            for path in new or [""]:
                self.fs.cp_file(source.path(path), target.path(path))
            for path in set(old) - new.keys():
                self.fs.rm_file(target.path(path))
        elif new:
            disk.replace_folder(source.root, target.root)
        else:
            disk.replace(source.root, target.root)

    def remove(self, name: str = "") -> None:
        """Delete a file, or the files below a folder, as far as the claim allows."""
        below = self / name
        is_folder = self.fs.isdir(below.root)
        for path in below.tree() if is_folder else [""]:
            if not objection(below.url_of(path), self.claim):
                with suppress(FileNotFoundError, NotADirectoryError):
                    self.fs.rm_file(below.path(path))
        if is_folder and self.local:
            below.remove_empty_folders()

    def remove_empty_folders(self) -> None:
        for name in self.names():
            if os.path.isdir(self.path(name)) and not os.path.islink(self.path(name)):
                (self / name).remove_empty_folders()
        with suppress(OSError):
            os.rmdir(self.root)
