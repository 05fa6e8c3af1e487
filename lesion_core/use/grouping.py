"""Searching a workspace's pictures for joins, from what it has stored of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lesion_core.catalog.fingerprint import as_array
from lesion_core.catalog.identity import joins_in_force, with_groups
from lesion_core.catalog.picture_joins import Join, PictureJoins
from lesion_core.encoders.spec import FACTS, SKETCHES, Extraction, FeatureSpec
from lesion_core.errors import UnreadableFile
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import Workspace
from lesion_core.use.snapshot import Snapshot

if TYPE_CHECKING:  # with nothing to search, a run must not wait for faiss and OpenCV
    from lesion_core.catalog.neighbours import Transform
    from lesion_core.catalog.pairing import Gallery

Given = Mapping[str, Mapping[str, np.ndarray]]  # results by key, then by content
_BLOCK = 65_536


class Pictures:
    """The pictures of a snapshot, deleted ones included, and the joins between them."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, workspace = snapshot, snapshot.workspace
        self.facts, self.stored = (
            ResultSet(workspace.results(FACTS)).by_content(),
            PictureJoins(workspace),
        )
        self._sketched = {content for content, _ in ResultSet(workspace.results(SKETCHES)).index()}

    @property
    def due(self) -> list[str]:
        """The contents that are yet to be searched."""
        return self.stored.due(self.facts, self._sketched)

    def search(self) -> Iterator[int]:
        """Search those that are due, and count them block by block. Nothing is written."""
        if not (due := self.due):
            return
        from lesion_core.catalog.pairing import search

        specs, sets = self.snapshot.specs, self.snapshot.recipe.features
        found, kept = specs.features(), self.snapshot.recipe.stored_features
        frozen = [found[name][0] for name in found if name in kept and sets[name].learn == "frozen"]
        gallery = gallery_of(
            self.snapshot.workspace, self.facts, likeness_key(frozen), self._unmigrated()
        )
        apart = set(self.snapshot.collection.setup.apart)
        known = [join for join in self.stored.joins if join[:2] not in apart]
        for contents, joins in search(gallery, due, known):
            among = {c: len(self.facts) * (c in self._sketched) for c in contents}
            self.stored.add(among, joins)
            yield len(contents)

    def _unmigrated(self) -> Given:
        """A workspace of format 1 has no sketches, so commands that only read it make their own."""
        from lesion_core.extraction.gather import gather

        files, made = self.snapshot.files, dict[str, np.ndarray]()
        if self.snapshot.workspace.marker["format"] == 1:
            with suppress(UnreadableFile):  # without the images, their fingerprints must do
                for chunk in gather(files, Extraction(), sketches=True):
                    contents = (files[index].content for index in chunk.indices)
                    made.update(zip(contents, chunk.results[SKETCHES], strict=True))
        return {SKETCHES: made}

    @cached_property
    def joins(self) -> list[Join]:
        """Those that neither the ids nor the user overrule."""
        images, apart = self.snapshot.catalog().images, self.snapshot.collection.setup.apart
        return joins_in_force(images, self.stored.joins, apart)

    def grouped(self) -> pd.DataFrame:
        """The usable images with their groups. One that was set aside can still link two others."""
        return self.snapshot.usable(with_groups(self.snapshot.catalog().images, self.joins))


def likeness_key(specs: Sequence[FeatureSpec]) -> str | None:
    """The features to judge likeness by: the lesion's own say more than the whole picture's."""
    return min(specs, key=lambda spec: spec.view.kind == "whole").key if specs else None


def gallery_of(
    workspace: Workspace | None,
    facts: Mapping[str, Mapping[str, Any]],
    features: str | None,
    given: Given | None = None,
) -> "Gallery":
    """The pictures in `facts`. Results that are not stored may be `given`."""
    from lesion_core.catalog.pairing import Gallery
    from lesion_core.imaging.sketch import SKETCH

    contents, given = sorted(facts), given or {}
    sketches, values = (_Rows(workspace, key, contents, given) for key in (SKETCHES, features))
    blank = np.zeros(SKETCH.itemsize, np.uint8)
    sketches.given |= {content: blank for content in contents if not sketches.has(content)}
    return Gallery(
        contents,
        as_array([facts[content]["fingerprint"] for content in contents]),
        sketches.read(range(len(contents)), np.asarray).view(SKETCH)[:, 0],
        np.flatnonzero([values.has(content) for content in contents]),
        values.read,
    )


class _Rows:
    """The results under one key, from the store or from memory."""

    def __init__(
        self, workspace: Workspace | None, key: str | None, contents: list[str], given: Given
    ) -> None:
        self.contents, self.given = contents, dict(given.get(key or "", {}))
        self.stored = ResultSet(workspace.results(key)) if workspace and key else None

    def has(self, content: str) -> bool:
        return content in self.given or bool(self.stored and (content, 0) in self.stored.index())

    def read(self, places: Sequence[int], transform: "Transform") -> np.ndarray:
        contents = [self.contents[place] for place in places]
        stored = [n for n, content in enumerate(contents) if content not in self.given]
        if self.stored and len(stored) == len(contents):
            return self.stored.values([(content, 0) for content in contents], transform)
        # Block by block into one array, as a second copy of it would take gigabytes.
        out = None
        given = [n for n, content in enumerate(contents) if content in self.given]
        blocks = [
            part[at : at + _BLOCK] for part in (stored, given) for at in range(0, len(part), _BLOCK)
        ]
        for block in blocks:
            if self.stored and contents[block[0]] not in self.given:
                values = self.stored.values([(contents[n], 0) for n in block], transform)
            else:
                values = transform(np.stack([self.given[contents[n]] for n in block]))
            out = np.empty((len(contents), values.shape[1]), values.dtype) if out is None else out
            out[block] = values
        assert out is not None
        return out
