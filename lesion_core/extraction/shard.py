"""One unit of distributed work: locations in, a small receipt out."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from lesion_core.encoders.spec import FAILURES, Extraction
from lesion_core.extraction.plan import Item
from lesion_core.extraction.tables import read_outlines, write_results
from lesion_core.store.workspace import Workspace

ON_IMAGES = "processor time without the store"


class Shard(NamedTuple):
    workspace: str
    extraction: Extraction
    items: list[Item]
    outline_parts: dict[str, list[str]]  # where the outlines found earlier are, by key


class ShardResult(NamedTuple):
    computed: list[str]
    set_aside: dict[str, str]
    seconds: dict[str, float]


def run_shard(shard: Shard, threads: int = 1) -> ShardResult:
    from lesion_core.extraction.compute import Extractor

    workspace = Workspace(shard.workspace)
    stored: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, records in shard.outline_parts.items():
        for content, outline in read_outlines(workspace, key, records).items():
            stored[content][key] = outline
    clock = time.process_time()
    results = Extractor(shard.extraction, [workspace.weights.url], threads).run(shard.items, stored)
    spent = {**results.seconds, ON_IMAGES: time.process_time() - clock}
    start = time.perf_counter()
    for key, rows in results.rows.items():
        write_results(workspace, key, rows, results.values[key], results.encoding[key])
    if lasting := [failure for failure in results.set_aside if failure.lasting]:
        rows = [(failure.content, -1) for failure in lasting]
        write_results(
            workspace,
            FAILURES,
            rows,
            [{"reason": failure.reason, "expires": None} for failure in lasting],
        )
    set_aside = {failure.content: failure.reason for failure in results.set_aside}
    computed = [item.file.content for item in shard.items if item.file.content not in set_aside]
    return ShardResult(computed, set_aside, spent | {"store": time.perf_counter() - start})
