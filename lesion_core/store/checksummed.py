"""Immutable files whose names end in the checksum of their bytes: `<stem>.<checksum>.<type>`.

Writing one is a commit, and a damaged one can never be mistaken for data.
"""

import json
from typing import Any

from lesion_core.errors import LesionError
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum


def write_checksummed(
    folder: Folder, stem: str, suffix: str, data: bytes, *, durable: bool = True
) -> str:
    name = f"{stem}.{checksum(data)}.{suffix}"
    folder.write(name, data, durable=durable)
    return name


def is_intact(name: str, data: bytes) -> bool:
    return name.split(".")[-2:-1] == [checksum(data)]


def read_intact(folder: Folder) -> dict[str, bytes]:
    """Read a folder's undamaged files, listing again if one is replaced meanwhile."""
    found: dict[str, bytes] = {}
    for _ in range(10):
        names = folder.names()
        found |= folder.read_many(name for name in names if name not in found)
        if all(name in found for name in names):
            break
    return {name: found[name] for name in names if name in found and is_intact(name, found[name])}


class Document:
    """A mutable stored value. Concurrent writers each leave a version, for readers to merge."""

    def __init__(self, folder: Folder, suffix: str = "json", *, replicated: bool = False) -> None:
        self.folder = folder
        self.suffix = suffix
        self.replicated = replicated  # stored twice, for what cannot be computed again
        self._read: list[str] = []

    def versions(self) -> list[bytes]:
        """The distinct intact versions, oldest first."""
        intact = read_intact(self.folder)
        if self.replicated and not intact and self.folder.names() and not read_intact(self.folder):
            raise LesionError(
                f"Every copy in {self.folder.url} is damaged. Restore that folder from a backup."
            )
        self._read = list(intact)
        return list(dict.fromkeys(reversed(intact.values())))[::-1]

    def latest(self) -> Any:
        versions = self.versions()
        return json.loads(versions[-1]) if versions else None

    def replace(self, data: bytes) -> None:
        """Store a new version, then drop those that this handle has read."""
        numbers = [int(name[:8]) for name in self.folder.names() if name[:8].isdigit()]
        stem = f"{max(numbers, default=0) + 1:08d}"
        copies = "ab" if self.replicated else "a"
        written = [
            write_checksummed(self.folder, stem + copy, self.suffix, data) for copy in copies
        ]
        for name in self._read:
            if name not in written:
                self.folder.remove(name)
        self._read = written

    def replace_json(self, value: Any) -> None:
        self.replace(json.dumps(value, indent=1).encode())
