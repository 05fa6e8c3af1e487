"""Deciding what to compute: pure functions of the catalog, the recipe and the store."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from lesion_core.catalog.listing import File
from lesion_core.encoders.spec import FACTS, SKETCHES, Extraction
from lesion_core.errors import LesionError
from lesion_core.store.locations import exists
from lesion_core.store.results import ResultSet, Row
from lesion_core.store.workspace import Workspace

Need = tuple[str, int]  # a result set's key, and the variant of the image


class Item(NamedTuple):
    file: File
    needs: tuple[Need, ...]


class Shard(NamedTuple):
    workspace: str
    extraction: Extraction
    items: list[Item]
    outline_parts: dict[str, list[str]]  # where the outlines found earlier are, by key


def plan(
    files: Iterable[File],
    wanted: Mapping[str, Iterable[Row]],
    stored: Mapping[str, Container[Row]],
) -> list[Item]:
    """One item for each content that lacks any of the rows wanted under each key."""
    needs: dict[str, dict[Need, None]] = {}
    for key, rows in wanted.items():
        present = stored[key]
        for row in rows:
            if row not in present:
                needs.setdefault(row[0], {})[key, row[1]] = None
    return [
        Item(file, tuple(lacking)) for file in files if (lacking := needs.pop(file.content, None))
    ]


def shards(items: Sequence[Item], workers: int, largest: int = 64) -> list[list[Item]]:
    """Full shards first, then ever smaller ones, so that all workers finish together."""
    views = [max(Counter(key for key, _ in item.needs).values()) for item in items]
    left, out, filled, target = sum(views), list[list[Item]](), 0, 0
    for item, count in zip(items, views, strict=True):
        if filled >= target:
            out.append([])
            filled, target = 0, min(largest, max(4, left // (2 * workers)))
        out[-1].append(item)
        filled += count
        left -= count
    return out


class ExtractionPlan:
    """What the store lacks, and the shards that would compute it.

    `rows` has the rows wanted under each key. By default that is everything, of every file.
    """

    def __init__(
        self,
        workspace: Workspace,
        extraction: Extraction,
        files: Sequence[File],
        rows: Mapping[str, Iterable[Row]] | None = None,
    ) -> None:
        self.workspace, self.extraction = workspace, extraction
        everything = rows is None
        if rows is None:
            keys = [
                FACTS,
                SKETCHES,
                *(spec.key for spec in extraction.outlines + extraction.features),
            ]
            rows = dict.fromkeys(keys, tuple((file.content, 0) for file in files))
        keys = [*rows, *(spec.key for spec in extraction.outlines)]
        self._stored = {key: ResultSet(workspace.results(key)).index() for key in set(keys)}
        if everything and workspace.is_migrating("images"):  # which sketches those that it knows
            self._stored[SKETCHES] = self._stored[SKETCHES] | self._stored[FACTS]
        self.items = plan(files, rows, self._stored)

    def needs(self) -> Counter[str]:
        """How many rows each result set lacks."""
        return Counter(key for item in self.items for key, _ in item.needs)

    def reasons(self) -> Counter[str]:
        """Why the images are in the plan."""

        def reason(item: Item) -> str:
            if (FACTS, 0) in item.needs:
                return "new or changed content"
            if all(variant for _, variant in item.needs):
                return "augmented views are missing"
            if any(not self._stored[key] for key, _ in item.needs):
                return "a new encoder or setting"
            return "results are missing: an interrupted run, or damage"

        return Counter(map(reason, self.items))

    def require_sources(self) -> None:
        """Training can do without a source that is away, unless it has to read it after all."""
        for url in {item.file.source for item in self.items if item.file.path}:
            if not exists(url):
                raise LesionError(f"The source {url} is missing, and this recipe needs it.")

    def shards(self, workers: int, largest: int) -> list[Shard]:
        return [self.shard(items) for items in shards(self.items, workers, largest)]

    def shard(self, items: list[Item]) -> Shard:
        rows = [(item.file.content, 0) for item in items]
        parts = {}
        for spec in self.extraction.outlines:
            index = self._stored[spec.key]
            parts[spec.key] = sorted({index[row][0] for row in rows if row in index})
        return Shard(self.workspace.url, self.extraction, items, parts)
