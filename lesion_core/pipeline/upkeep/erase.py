"""Taking rows out of the store, whose parts are never changed in place."""

from collections import defaultdict
from collections.abc import Callable

import pyarrow as pa

from lesion_core.catalog.picture_joins import PictureJoins
from lesion_core.encoders.spec import FACTS
from lesion_core.errors import MissingResults
from lesion_core.extraction.tables import has_arrays
from lesion_core.extraction.trained import ARTIFACT
from lesion_core.store.formats import from_parquet
from lesion_core.store.layout import PREDICTIONS
from lesion_core.store.results import ResultSet, rows_of
from lesion_core.store.workspace import Workspace

_PART_ROWS = 1024


def erase_results(workspace: Workspace, contents: set[str]) -> None:
    """Remove all that was computed from these images, and the fits, which may hold their rows."""
    workspace.remove("state/last")
    for name in set((workspace / "artifacts").names()) - {ARTIFACT, PREDICTIONS}:
        workspace.remove(f"artifacts/{name}")
    for name in (workspace / f"artifacts/{PREDICTIONS}").names():
        data = workspace.artifact(PREDICTIONS, name)
        if not data or contents.intersection(from_parquet(data, ["content"])[0].to_pylist()):
            workspace.remove(f"artifacts/{PREDICTIONS}/{name}")
    if (joins := PictureJoins(workspace)).searched:
        joins.drop(contents)
        joins.save()
    # The facts go last: while they are there, an interrupted caller finds the images again.
    for key in sorted((workspace / "results").names(), key=FACTS.__eq__):
        rewrite(
            ResultSet(workspace.results(key)), lambda content: content not in contents, merge=False
        )


def rewrite(results: ResultSet, keep: Callable[[str], bool], merge: bool = True) -> tuple[int, int]:
    """Replace the parts that are small or hold unwanted rows; count them, and the rows dropped.

    New parts are committed before old ones go, so a reader always finds every row.
    """
    index, parts = results.index(), results.parts()
    live = {
        record: [
            place
            for place, row in enumerate(rows_of(table))
            if index[row] == (record, place) and keep(row[0])
        ]
        for record, table in parts.items()
    }
    stale = [record for record in parts if len(live[record]) < len(parts[record])]
    small = [record for record in parts if merge and len(live[record]) < _PART_ROWS // 2]
    chosen = list(dict.fromkeys(stale + (small if len(small) > 1 else [])))
    batches, filled = defaultdict(list), 0
    for record in chosen:
        if live[record]:
            batches[filled // _PART_ROWS].append(parts[record].take(live[record]))
            filled += len(live[record])
    numbers = has_arrays(results.folder.url.rpartition("/")[2])
    for tables in batches.values():
        table = pa.concat_tables(tables, promote_options="default")
        try:
            results.write(table, results.values(rows_of(table)) if numbers else None, durable=True)
        except MissingResults:  # a damaged part has just been withdrawn: start again without it
            results.refresh()
            return rewrite(results, keep, merge)
    for record in chosen:
        results.discard(record)
    return len(chosen), sum(len(parts[record]) - len(live[record]) for record in chosen)
