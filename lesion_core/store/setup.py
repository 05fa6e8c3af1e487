"""What a workspace remembers: its sources, tables, recipe and withdrawn images."""

import os
from typing import Any, NamedTuple

from pydantic import BaseModel

from lesion_core.store.weights import Weights
from lesion_core.store.workspace import Workspace


class Place(BaseModel):
    """An input's location, also stored relative to the workspace in case both move together."""

    url: str
    relative: str | None = None
    checksum: str | None = None  # of a table, to recognise it after a move
    mounts: list[str] = []  # of a source: the subfolders that were on other disks

    @classmethod
    def of(cls, url: str, workspace: Workspace) -> "Place":
        both_local = workspace.local and "://" not in url
        return cls(url=url, relative=os.path.relpath(url, workspace.url) if both_local else None)

    @property
    def levels_up(self) -> int:
        """How many folders above the workspace its path leads."""
        return (self.relative or "").split("/").count("..")

    def candidates(self, workspace: Workspace) -> list[str]:
        """The URLs where it may be now. After a move or a copy, the relative one comes first."""
        if self.relative is None or not workspace.local:
            return [self.url]
        moved = os.path.normpath(os.path.join(workspace.url, self.relative))
        same = os.path.realpath(moved) == os.path.realpath(self.url)
        return [self.url] if same else [moved, self.url]


class Frame(NamedTuple):
    """A table that was given as a DataFrame."""

    text: str  # as CSV
    is_labels: bool  # or else metadata
    call: int = 0  # later calls have higher numbers


class Setup(BaseModel):
    sources: list[Place] = []
    tables: list[Place] = []
    frames: list[Frame] = []
    masks: list[Place] = []
    recipe: dict[str, Any] | None = None
    weights: dict[str, Weights] = {}
    withdrawn: list[str] = []
    apart: list[tuple[str, str]] = []  # pairs of contents that the user says are different lesions

    @property
    def places(self) -> list[Place]:
        return self.sources + self.tables + self.masks


class StoredSetup:
    def __init__(self, workspace: Workspace) -> None:
        self.document = workspace.state("setup", replicated=True)
        versions = [Setup.model_validate_json(data) for data in self.document.versions()]
        self.value = versions[-1].model_copy(deep=True) if versions else Setup()
        self._stored = versions
        for other in versions[:-1]:  # merge the versions that concurrent runs wrote
            for kind in ("sources", "tables", "masks"):
                places = getattr(self.value, kind)
                urls = {place.url for place in places}
                places += [place for place in getattr(other, kind) if place.url not in urls]
            self.value.withdrawn = sorted({*self.value.withdrawn, *other.withdrawn})
            self.value.apart = sorted({*self.value.apart, *other.apart})

    def save(self) -> None:
        if self._stored != [self.value]:
            self.document.replace(self.value.model_dump_json(indent=1).encode())
            self._stored = [self.value.model_copy(deep=True)]
