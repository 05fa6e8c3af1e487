"""The workspace: its format, its lock, and where each kind of thing is kept."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lesion_core.errors import LesionError, NewerFormat
from lesion_core.machine.folders import cache_folder
from lesion_core.store import disk
from lesion_core.store.checksummed import Document, read_intact, write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.guard import Claim
from lesion_core.store.keys import key_of
from lesion_core.store.layout import MARKER, is_own, is_own_file
from lesion_core.store.locations import Location, absolute

FORMAT = 2

log = logging.getLogger(__name__)


def read_versioned(folder: Folder, name: str, kind: str) -> dict[str, Any]:
    """Read the JSON file that states a folder's format, and refuse a newer format."""
    try:
        record = json.loads(folder.read(name))
        found = int(record["format"])
    except (FileNotFoundError, NotADirectoryError):
        raise LesionError(
            f"{folder.url} is not a {kind}: it has no {name}. Check the path."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise LesionError(f"{folder.url_of(name)} is damaged. Restore it from a backup.") from None
    if found > FORMAT:
        raise NewerFormat(
            f"{folder.url} is a {kind} of format {found}, and this Lesionflow reads up to "
            f"format {FORMAT}. Upgrade Lesionflow; nothing was changed."
        )
    return record


class OwnFolder(Folder):
    """A folder of the workspace at `top`. A user's files in it are neither seen nor changed."""

    def __init__(self, location: Location, top: str) -> None:
        super().__init__(location, Claim(lambda url: is_own_file(url[len(top) + 1 :])))
        self.top = top

    def __truediv__(self, name: str) -> "OwnFolder":
        return OwnFolder(self.url_of(name), self.top)

    def names(self) -> list[str]:
        return [name for name in super().names() if is_own(self._below_top(name))]

    def tree(self) -> dict[str, dict[str, Any]]:
        found = super().tree()
        return {name: info for name, info in found.items() if is_own_file(self._below_top(name))}

    def _below_top(self, name: str) -> str:
        return self.url_of(name)[len(self.top) + 1 :]


class Workspace(OwnFolder):
    """The folder of all results, models and reports. `marker` is its `workspace.json`."""

    def __init__(self, location: Location, *, create: bool = False) -> None:
        super().__init__(location, absolute(location))
        if create and not self.exists(MARKER):
            # A run that starts at the same moment may have written the marker by now.
            if (names := Folder(self.url).names()) and MARKER not in names:
                raise LesionError(
                    f"{self.url} holds other files and is not a workspace. "
                    "Name a new or empty folder."
                )
            self.mark({"format": FORMAT})
            if self.local:
                disk.close_to_others(self.root)
        self.marker = read_versioned(self, MARKER, "workspace")
        self.weights = self / "weights"
        self.models = self / "models"
        self.reports = self / "reports"

    def mark(self, marker: dict[str, Any]) -> None:
        self.write(MARKER, json.dumps(marker).encode())
        self.marker = marker

    def is_migrating(self, step: str) -> bool:
        """Whether this step of the migration to the current format is yet to be finished."""
        return self.marker["format"] < FORMAT or step in self.marker.get("pending", ())

    def state(self, name: str, suffix: str = "json", *, replicated: bool = False) -> Document:
        return Document(self / f"state/{name}", suffix, replicated=replicated)

    def results(self, key: str) -> Folder:
        return self / f"results/{key}"

    def artifact(self, kind: str, key: str) -> bytes | None:
        return next(iter(read_intact(self / f"artifacts/{kind}/{key}").values()), None)

    def store_artifact(self, kind: str, key: str, suffix: str, data: bytes) -> None:
        """Keep `data` in place of whatever the key held."""
        folder = self / f"artifacts/{kind}/{key}"
        earlier = folder.names()
        name = write_checksummed(folder, kind, suffix, data)
        for old in set(earlier) - {name}:
            folder.remove(old)

    def cached(self, kind: str, key: str, suffix: str, make: Callable[[], bytes]) -> bytes:
        if (data := self.artifact(kind, key)) is None:
            self.store_artifact(kind, key, suffix, data := make())
        return data

    @contextmanager
    def exclusive(self, name: str = "run", *, wait: bool = True) -> Iterator[bool]:
        """Lock the workspace so that runs do not repeat work. Yields whether the lock is held."""
        # The system frees the lock when its holder dies. On object storage it covers this machine
        # only, but the store stays correct without it.
        from filelock import FileLock, Timeout

        folder = self.root if self.local else cache_folder("locks", key_of(self.url))
        lock = FileLock(f"{folder}/.{name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if wait:
                log.info("Another run is using %s: waiting for it.", self.url)
                lock.acquire()
        disk.close_to_others(lock.lock_file)
        try:
            yield lock.is_locked
        finally:
            lock.release(force=True)
