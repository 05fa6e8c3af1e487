"""The one rule for writing and deleting: Lesionflow changes only files that it wrote."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property

from lesion_core.errors import LesionError
from lesion_core.store.layout import is_own_file
from lesion_core.store.locations import exists, is_within, path_below


@dataclass(frozen=True)
class Inputs:
    """The files, folders and workspaces that a command reads, and so must not write to."""

    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    workspaces: tuple[str, ...] = ()

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __contains__(self, url: str) -> bool:
        if any(is_within(url, folder) for folder in self.folders):
            return True
        kept = (path_below(url, workspace) or "" for workspace in self.workspaces)
        if any(is_own_file(path) for path in kept):
            return True
        return bool(self.files) and exists(url) and not self._known.isdisjoint(_identities([url]))

    @cached_property
    def _known(self) -> set[object]:
        return _identities(self.files)


@dataclass(frozen=True)
class Claim:
    """What a command may change. `is_ours` tells whether Lesionflow wrote the file at a URL."""

    is_ours: Callable[[str], bool]
    inputs: Inputs = Inputs()
    overwrite: bool = False


def objection(url: str, claim: Claim) -> str | None:
    """Why `url` may not be written or deleted, or None if it may."""
    if url in claim.inputs:
        return f"{url} is among the inputs, so it is left alone. Choose another output."
    if claim.overwrite or claim.is_ours(url) or not exists(url):
        return None
    return (
        f"{url} exists and is not as Lesionflow wrote it, so it is left alone. Choose another "
        "output, or give --overwrite to replace it."
    )


def require_writable(url: str, claim: Claim) -> None:
    if reason := objection(url, claim):
        raise LesionError(reason)


def _identities(urls: Iterable[str]) -> set[object]:
    """The URLs, plus the inodes of local files, which are the same under any link or spelling."""
    found: set[object] = set()
    for url in urls:
        found.add(url)
        with suppress(OSError):
            stat = os.stat(url)
            found.add((stat.st_dev, stat.st_ino))
    return found
