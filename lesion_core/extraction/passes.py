"""A pass over the images: what it lacks, and the shards that would compute that."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from lesion_core.catalog.listing import File
from lesion_core.encoders.spec import FACTS, Extraction
from lesion_core.extraction.plan import Item, plan, shards
from lesion_core.extraction.shard import Shard
from lesion_core.store.results import ResultSet, Row
from lesion_core.store.workspace import Workspace


class ExtractionPlan:
    """`rows` gives the rows wanted under each key. By default: everything, of every file."""

    def __init__(
        self,
        workspace: Workspace,
        extraction: Extraction,
        files: Sequence[File],
        rows: Mapping[str, Iterable[Row]] | None = None,
    ) -> None:
        self.workspace, self.extraction = workspace, extraction
        if rows is None:
            keys = [FACTS, *(spec.key for spec in extraction.outlines + extraction.features)]
            rows = dict.fromkeys(keys, tuple((file.content, 0) for file in files))
        keys = [*rows, *(spec.key for spec in extraction.outlines)]
        self._stored = {key: ResultSet(workspace.results(key)).index() for key in set(keys)}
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

    def shards(self, workers: int, largest: int) -> list[Shard]:
        return [self.shard(items) for items in shards(self.items, workers, largest)]

    def shard(self, items: list[Item]) -> Shard:
        rows = [(item.file.content, 0) for item in items]
        parts = {}
        for spec in self.extraction.outlines:
            index = self._stored[spec.key]
            parts[spec.key] = sorted({index[row][0] for row in rows if row in index})
        return Shard(self.workspace.url, self.extraction, items, parts)
