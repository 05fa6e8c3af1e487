"""A set of per-image results under one key, stored as immutable parts.

A part is `values/<part>.zarr` (if the set holds numbers) and `rows/<part>.<checksum>.parquet`.
The Parquet file is written last and is the commit record: it lists the rows, and carries the
checksums of the Zarr files. A row that two writers both computed is read once.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lesion_core.errors import MissingResults
from lesion_core.store.checksummed import is_intact, read_intact, write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.formats import from_parquet, from_zarr, to_parquet, to_zarr
from lesion_core.store.keys import checksum

Row = tuple[str, int]  # content hash, and 0 for the plain image or an augmented view's index
ROW_FIELDS = [pa.field("content", pa.string()), pa.field("variant", pa.int32())]
_KEPT_BYTES = 256 << 20


def rows_of(table: pa.Table) -> list[Row]:
    return list(zip(table["content"].to_pylist(), table["variant"].to_pylist(), strict=True))


def array_of(record: str) -> str:
    return f"{record.split('.')[0]}.zarr"


class ResultSet:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.records = folder / "rows"
        self.arrays = folder / "values"
        self._parts: dict[str, pa.Table] | None = None
        self._index: dict[Row, tuple[str, int]] | None = None
        self._kept: dict[str, np.ndarray] = {}

    def write(
        self, table: pa.Table, values: np.ndarray | None = None, *, durable: bool = False
    ) -> str:
        """Write a new part. One that replaces others must be `durable`."""
        # Any other part that a power cut damages fails its checksum, and is computed again.
        part = f"{uuid.uuid4().hex[:16]}-{len(table)}"  # a listing alone then counts the rows
        files = {} if values is None else to_zarr(values)
        for name, data in files.items():
            self.arrays.write(f"{part}.zarr/{name}", data, durable=durable)
        sums = json.dumps({name: checksum(data) for name, data in files.items()})
        table = table.replace_schema_metadata({"checksums": sums})
        return write_checksummed(self.records, part, "parquet", to_parquet(table), durable=durable)

    def discard(self, record: str) -> None:
        self.records.remove(record)
        self.arrays.remove(array_of(record))
        self.refresh()

    def refresh(self) -> None:
        self._parts = self._index = None

    def parts(self) -> dict[str, pa.Table]:
        """The table of each committed part, cached until `refresh`."""
        if self._parts is None:
            found = read_intact(self.records)
            self._parts = {record: from_parquet(data) for record, data in found.items()}
        return self._parts

    def index(self) -> dict[Row, tuple[str, int]]:
        """Map each stored row to its part and its position in that part."""
        if self._index is None:
            self._index = {
                row: (record, place)
                for record, table in self.parts().items()
                for place, row in enumerate(rows_of(table))
            }
        return self._index

    def by_content(self, records: Iterable[str] | None = None) -> dict[str, dict[str, Any]]:
        """Rows by content hash, from all intact parts or only from those named in `records`."""
        if records is None:
            tables = list(self.parts().values())
        else:
            found = self.records.read_many(records)
            tables = [from_parquet(data) for name, data in found.items() if is_intact(name, data)]
        return {row["content"]: row for table in tables for row in table.to_pylist()}

    def files(self, record: str) -> dict[str, bytes] | None:
        """A part's Zarr files, or None if any is missing or damaged."""
        sums = json.loads(self.parts()[record].schema.metadata[b"checksums"])
        files = (self.arrays / array_of(record)).read_many(sums)
        return files if {name: checksum(data) for name, data in files.items()} == sums else None

    def values(
        self, rows: Sequence[Row], transform: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """Read the values of `rows`, in order. `transform` runs block by block, to save memory."""
        out: np.ndarray | None = None
        todo = list(range(len(rows)))
        while todo:
            index, places = self.index(), defaultdict(list)
            if absent := sum(rows[target] not in index for target in todo):
                raise MissingResults(
                    f"{absent} rows of {self.folder.url} are missing or damaged. "
                    "`lesion run` or `lesion extract` computes them."
                )
            for target in todo:
                record, position = index[rows[target]]
                places[record].append((target, position))
            todo, lost, targets, blocks = [], [], list[int](), []
            for count, (record, pairs) in enumerate(places.items(), 1):
                part_targets, positions = zip(*pairs, strict=True)
                if (part := self._array(record)) is None:
                    todo += part_targets
                    lost.append(record)
                else:
                    targets += part_targets
                    blocks.append(part[list(positions)])
                if targets and (len(targets) >= 2048 or count == len(places)):
                    block = np.concatenate(blocks)
                    block = transform(block) if transform else block
                    if out is None:
                        out = np.empty((len(rows), block.shape[1]), block.dtype)
                    out[targets] = block
                    targets, blocks = [], []
            # These parts are damaged, or were merged into another after they were listed.
            for record in lost:
                self.discard(record)
        return np.empty((0, 0), np.float32) if out is None else out

    def _array(self, record: str) -> np.ndarray | None:
        if record in self._kept:
            return self._kept[record]
        if (files := self.files(record)) is None:
            return None
        values = from_zarr(files)
        # Cross-validation reads the same parts again and again.
        if len(self._kept) * values.nbytes < _KEPT_BYTES:
            self._kept[record] = values
        return values
