"""One unit of distributed work: locations go in, and a small result comes out."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from lesion_core.encoders.spec import FAILURES
from lesion_core.extraction.plan import Shard
from lesion_core.extraction.tables import read_outlines, write_results
from lesion_core.store.workspace import Workspace

ON_IMAGES = "processor time without the store"


class ShardResult(NamedTuple):
    computed: list[str]  # contents
    set_aside: dict[str, str]  # the reason for each content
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
    if permanent := [failure for failure in results.set_aside if failure.permanent]:
        rows = [(failure.content, -1) for failure in permanent]
        write_results(
            workspace,
            FAILURES,
            rows,
            [{"reason": failure.reason, "expires": None} for failure in permanent],
        )
    set_aside = {failure.content: failure.reason for failure in results.set_aside}
    computed = [item.file.content for item in shard.items if item.file.content not in set_aside]
    return ShardResult(computed, set_aside, spent | {"store": time.perf_counter() - start})
