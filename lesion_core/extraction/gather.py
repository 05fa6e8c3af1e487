"""Get results for a list of files in this process: read the stored ones, compute the rest."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lesion_core.catalog.listing import Failure, File
from lesion_core.catalog.sources import is_zip
from lesion_core.encoders.spec import FACTS, SKETCHES, Extraction
from lesion_core.extraction.compute import Extractor
from lesion_core.extraction.plan import plan
from lesion_core.machine.limits import cores
from lesion_core.store.locations import exists
from lesion_core.store.workspace import Workspace

_CHUNK = 256


class Chunk(NamedTuple):
    indices: list[int]  # indices of the files that have results
    results: dict[str, list[Any]]  # by key, in the order of `indices`
    failed: list[Failure]


def gather(
    files: Sequence[File],
    extraction: Extraction,
    search_paths: Sequence[str] = (),
    workspace: Workspace | None = None,
    sketches: bool = False,
) -> Iterator[Chunk]:
    keys = [FACTS, *(spec.key for spec in extraction.outlines + extraction.features)]
    keys += [SKETCHES] * sketches
    extractor, readers = Extractor(extraction, search_paths, cores()), {}
    if workspace:
        from lesion_core.extraction.tables import stored_reader

        readers = {key: stored_reader(workspace, key) for key in keys}
    for start in range(0, len(files), _CHUNK):
        chunk = files[start : start + _CHUNK]
        rows = [(file.content, 0) for file in chunk]
        found = {key: readers[key](rows) if readers else {} for key in keys}
        # Facts without `detail` have not been migrated, so the image's results may be outdated.
        for file, row in zip(chunk, rows, strict=True):
            if found[FACTS].get(row, {"detail": 0}).get("detail") is None and _is_there(file):
                for stored in found.values():
                    stored.pop(row, None)
        reasons = {}
        if items := plan(chunk, dict.fromkeys(keys, rows), found):
            results = extractor.run(items)
            reasons = {failure.content: failure.reason for failure in results.set_aside}
            for key, computed in results.rows.items():
                found[key].update(zip(computed, results.values[key], strict=True))
        good = [index for index, file in enumerate(chunk) if file.content not in reasons]
        yield Chunk(
            [start + index for index in good],
            {key: [found[key][rows[index]] for index in good] for key in keys},
            [Failure(file.url, reasons[file.content]) for file in chunk if file.content in reasons],
        )


def _is_there(file: File) -> bool:
    return exists(file.source if is_zip(file.source) else file.url)
