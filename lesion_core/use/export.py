"""A workspace's features with their ids and labels: in memory, or as Parquet or Zarr."""

import json
import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lesion_core.catalog.identity import SplitLedger, check_ids, check_split
from lesion_core.catalog.picture_joins import PictureJoins
from lesion_core.errors import LesionError
from lesion_core.learning.dataset import split_images
from lesion_core.store import disk
from lesion_core.store.folder import Folder
from lesion_core.store.formats import to_parquet
from lesion_core.store.guard import Claim
from lesion_core.store.history import History
from lesion_core.store.layout import CARD, REFIT
from lesion_core.store.locations import Location, absolute
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import Workspace
from lesion_core.use.grouping import Pictures
from lesion_core.use.outputs import inputs_of
from lesion_core.use.snapshot import Snapshot

log = logging.getLogger(__name__)
_BLOCK = 2048
_TEXT = ["image", "label", "group", "split"]
_NUMBERS = pa.list_(pa.float32())


def load_features(workspace: Location) -> "Features":
    """Open a workspace's stored features. No network runs, and nothing is written.

    Parameters
    ----------
    workspace
        The workspace: a folder or an `s3://` URL.

    Returns
    -------
    Features
        The images' ids, labels and split in `rows`, and their features in the same order.

    Examples
    --------
    >>> features = lesionflow.load_features("study")
    >>> train = features.rows["split"] == "train"
    >>> features.numpy()[train], features.rows["label"][train]
    """
    return Features(workspace)


class _Grouped(NamedTuple):
    images: pd.DataFrame
    split: pd.DataFrame
    ledger: SplitLedger
    unsaved: PictureJoins | None


class Features:
    """A workspace's features, for each image that is present and has all of them stored.

    Attributes
    ----------
    names : list of str
        The sets of features.
    """

    def __init__(self, workspace: Location) -> None:
        snapshot = Snapshot.read(store := Workspace(workspace))
        self._workspace, self._files = store, snapshot.collection.listing.files
        columns = snapshot.specs.columns()
        self._sets = {name: ResultSet(store.results(key)) for name, key in columns.items()}
        indexes = [results.index() for results in self._sets.values()]
        complete = {f.content for f in snapshot.files if all((f.content, 0) in i for i in indexes)}
        if not complete or not columns:
            raise LesionError(f"{store.url} has no features yet. Run `lesion extract` first.")
        contents = snapshot.usable(snapshot.catalog().images)["content"]
        self._snapshot, self._stored = snapshot, contents.isin(list(complete))
        if lacking := (~self._stored).sum():
            log.warning("%d images have no features yet, and are left out.", lacking)
        self._rows = [(content, 0) for content in contents[self._stored]]
        self.names = list(columns)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The columns `image`, `label`, `group` and `split`. Arrays follow its order."""
        images = self._grouped.images.assign(split=self._grouped.split["role"])
        return images[self._stored][_TEXT].reset_index(drop=True).replace("", None)

    @cached_property
    def _grouped(self) -> _Grouped:
        """As training would group and split them. New pictures are searched first."""
        recipe, given = self._snapshot.recipe, self._snapshot.catalog().images
        check_split(given, (given["label"] != "") & ~given["split_by_folder"])
        pictures, ledger = Pictures(self._snapshot), SplitLedger(self._workspace, recipe.split)
        found = sum(pictures.search())
        split = split_images(images := pictures.grouped(), recipe, ledger.roles)
        return _Grouped(images, split, ledger, pictures.stored if found else None)

    def numpy(self, name: str | None = None) -> np.ndarray:
        """One set of features as an array, or all sets side by side."""
        return np.hstack([results.values(self._rows) for results in self._chosen(name)])

    def pandas(self, name: str | None = None) -> pd.DataFrame:
        """The same as a DataFrame, indexed by `rows`."""
        return pd.DataFrame(self.numpy(name), index=pd.MultiIndex.from_frame(self.rows))

    def blocks(self, name: str | None = None) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
        """For each block of rows, its length and a function that reads it on any machine."""
        urls = [results.folder.url for results in self._chosen(name)]
        for start in range(0, len(self._rows), 4 * _BLOCK):
            rows = self._rows[start : start + 4 * _BLOCK]
            yield len(rows), partial(_read_block, urls, rows)

    def width(self, name: str | None = None) -> int:
        """The number of features in one set, or in all."""
        return sum(results.values(self._rows[:1]).shape[1] for results in self._chosen(name))

    def test_images_seen(self) -> int:
        """How many test images the current model has seen, if it was restored or refit.

        The split is the workspace's present one, which only the newest model follows.
        """
        history = History(self._workspace)
        if (name := history.current) is None or (name == history.newest and REFIT not in name):
            return 0
        if not self._workspace.models.exists(f"{name}/{CARD}"):
            return 0
        from lesion_core.use.model import Model

        rows = self._grouped.split
        seen = Model(self._workspace.url).seen.has_seen_group(rows)
        return int((seen & (rows["role"] == "test")).sum())

    def export(self, location: Location, *, overwrite: bool = False) -> None:
        """Write a .parquet file or a .zarr folder. Only an earlier export is replaced, unless
        `overwrite` is given. The workspace keeps the exported split from then on."""
        url = absolute(location)
        writers = {".parquet": self._to_parquet, ".zarr": self._to_zarr}
        if (suffix := "." + url.lower().rpartition(".")[2]) not in writers:
            raise LesionError(f"{url}: the name must end in .parquet or .zarr.")
        parent, name = posixpath.split(url)
        earlier = _files_of_export(url)
        claim = Claim(earlier.__contains__, inputs_of(self._files, self._workspace), overwrite)
        folder, hidden = Folder(parent, claim), Folder(disk.temporary_name(url))
        folder.require_replaceable(name)
        _, split, ledger, unsaved = self._grouped
        check_ids(split)
        if unsaved:
            unsaved.save()
        ledger.record(split)
        if folder.local:
            disk.make_folders(hidden.root if suffix == ".zarr" else folder.root)
        try:
            writers[suffix](hidden)
            folder.replace(posixpath.basename(hidden.url), name)
        finally:
            hidden.remove()

    def _chosen(self, name: str | None) -> list[ResultSet]:
        if name is not None and name not in self._sets:
            raise LesionError(f"There are no features {name!r}. Allowed: {', '.join(self._sets)}")
        return list(self._sets.values()) if name is None else [self._sets[name]]

    def _text(self) -> pa.Table:
        schema = pa.schema([(name, pa.string()) for name in _TEXT])
        return pa.Table.from_pandas(
            self.rows, schema, preserve_index=False
        ).replace_schema_metadata()

    def _to_parquet(self, target: Folder) -> None:
        fs, path = target.fs, target.root
        if target.local:
            disk.write(path, b"", durable=False)  # so that it is closed to others from the start
        text = self._text()
        schema = pa.schema([*text.schema, *((name, _NUMBERS) for name in self._sets)])
        options: dict[str, Any] = {"use_dictionary": False, "compression": "none"}
        with fs.open(path, "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
            for start in range(0, len(self._rows), _BLOCK):
                table = text.slice(start, _BLOCK)
                for name, results in self._sets.items():
                    values = results.values(self._rows[start : start + _BLOCK])
                    ends = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
                    table = table.append_column(
                        name, pa.ListArray.from_arrays(ends, values.ravel())
                    )
                writer.write_table(table.cast(schema))

    def _to_zarr(self, target: Folder) -> None:
        import zarr

        # zarr would read `::` in a name as a chain of file systems.
        store: Any = Path(target.root) if target.local else target.fs.get_mapper(target.root)
        group = zarr.create_group(store, attributes={"features": self.names})
        for name, results in self._sets.items():
            width = self.width(name)
            shape, chunks = (len(self._rows), width), (min(_BLOCK, len(self._rows)), width)
            array = group.create_array(name, shape=shape, chunks=chunks, dtype="float32")
            for start in range(0, len(self._rows), _BLOCK):
                array[start : start + _BLOCK] = results.values(self._rows[start : start + _BLOCK])
        target.write("rows.parquet", to_parquet(self._text()))


def _files_of_export(url: str) -> set[str]:
    """The files at or below `url` that an earlier export wrote."""
    folder = Folder(url)
    is_group = folder.fs.isdir(folder.root)
    table = "rows.parquet" if is_group else ""
    try:
        with folder.fs.open(folder.path(table)) as file:
            schema = pq.read_schema(file)
        settings = json.loads(folder.read("zarr.json")) if is_group else {}
    except (OSError, ValueError):
        return set()
    numbers = schema.types[len(_TEXT) :]
    # pandas and its like leave metadata in what they save.
    if schema.metadata or schema.names[: len(_TEXT)] != _TEXT:
        return set()
    if not is_group:
        return {url} if numbers and all(kind == _NUMBERS for kind in numbers) else set()
    names = settings.get("attributes", {}).get("features")
    arrays = "|".join(map(re.escape, names)) if names else ".+"
    pattern = re.compile(rf"rows\.parquet|zarr\.json|({arrays})/(zarr\.json|c/\d+/0)")
    return {folder.url_of(name) for name in folder.tree() if pattern.fullmatch(name)}


def _read_block(urls: Sequence[str], rows: Sequence[tuple[str, int]]) -> np.ndarray:
    return np.hstack([ResultSet(Folder(url)).values(rows) for url in urls])
