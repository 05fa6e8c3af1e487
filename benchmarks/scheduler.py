"""A simulation of a large cluster: what does a shard cost the driver and the scheduler?

Real Dask workers, all in one other process, take real shards through the real fan-out and only
sleep. The driver and the scheduler share this process, as in a local or a SLURM run, so its
processor time is their whole cost, with the workers' heartbeats and TLS.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import time
from contextlib import ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

from distributed import LocalCluster, Security, Worker

from lesion_core.catalog.listing import File
from lesion_core.encoders.spec import FACTS
from lesion_core.extraction.plan import Item, Shard
from lesion_core.extraction.shard import ShardResult
from lesion_core.extraction.specs import Specs
from lesion_core.recipes.loading import Changes, parse_recipe
from lesion_core.store.keys import checksum
from lesion_core.store.weights import Weights
from lesion_core.store.workspace import Workspace
from lesion_tasks import worker
from lesion_tasks.cluster import Cluster
from lesion_tasks.compute import Compute
from lesion_tasks.fanout import fan_out
from lesion_tasks.launch import security_of, throw_away_tls

IMAGES, REAL_SECONDS = 64, 5.0
LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "protocol": "tls://",
}


def default_shards(count: int) -> list[Shard]:
    recipe = parse_recipe(Changes().apply(None))
    names = (features.encoder for features in recipe.features.values())
    weights = {name: Weights(architecture=name, checksum=checksum(b"")) for name in names}
    workspace = Workspace("memory://benchmark", create=True)
    extraction = Specs(workspace, recipe, weights, masks=False).extraction()
    keys = [FACTS, *(spec.key for spec in extraction.outlines + extraction.features)]

    def item(at: int) -> Item:
        stamp, content = f"{at}:{time.time_ns()}:{time.time_ns()}", checksum(b"%d" % at)
        file = File("/data/isic/images", f"ISIC_{at:07d}.jpg", stamp, content)
        return Item(file, tuple((key, 0) for key in keys))

    parts: dict[str, list[str]] = {spec.key: [] for spec in extraction.outlines}
    spans = (range(at * IMAGES, (at + 1) * IMAGES) for at in range(count))
    return [Shard(workspace.url, extraction, list(map(item, span)), parts) for span in spans]


def sleep(shard: Shard, threads: int, seconds: float) -> ShardResult:
    time.sleep(seconds)
    stages = dict.fromkeys(("load", "decode", "segment", "views", "encode", "store"), seconds)
    return ShardResult([item.file.content for item in shard.items], {}, stages)


def host_workers(address: str, security: Security, count: int) -> None:
    async def run() -> None:
        start = partial(Worker, address, security=security, nthreads=1, memory_limit=0, **LOOPBACK)
        workers = [await start(dashboard=False) for _ in range(count)]
        await workers[0].finished()

    logging.disable()
    vars(worker)["_one_at_a_time"] = nullcontext()  # each worker here stands for a process
    asyncio.run(run())


def measure(cluster: Cluster, shards: list[Shard], seconds: float) -> tuple[float, float]:
    """Processor time and elapsed time."""
    work, computed = partial(sleep, seconds=seconds), set[str]()
    cpu, wall = time.process_time(), time.perf_counter()
    for receipt in fan_out(cluster, shards, update_wrapper(work, sleep)):
        computed.update(receipt.computed)
    assert len(computed) == IMAGES * len(shards)
    return time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--shards", type=int, default=3200)
    parser.add_argument("--sleep", type=float, default=0.3, help="seconds to a shard")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    shards = default_shards(given.shards)
    options = LOOPBACK | {"processes": False, "scheduler_kwargs": {"dashboard": False}}
    with ExitStack() as stack:
        security = security_of(tls := throw_away_tls(stack))
        dask = stack.enter_context(LocalCluster(n_workers=0, security=security, **options))
        arguments = dask.scheduler_address, security, given.workers
        host = multiprocessing.get_context("spawn").Process(target=host_workers, args=arguments)
        host.start()
        try:
            with Cluster(Compute(kind="scheduler", address=arguments[0], tls=tls)) as cluster:
                cluster.client.wait_for_workers(given.workers, timeout=300)
                measure(cluster, shards[: given.workers], given.sleep)
                cpu, wall = measure(cluster, shards, given.sleep)
        finally:
            logging.disable()
            host.kill()
    cost = cpu / given.shards
    result = vars(given) | {"simulation": True, "seconds": wall, "cpu_ms_per_shard": 1e3 * cost}
    result["workers_fed"] = int(REAL_SECONDS / cost)
    if result.pop("json"):
        print(json.dumps(result))
        return
    print(
        f"A simulation: {given.workers} Dask workers slept through {given.shards:,} shards of "
        f"{IMAGES} images in {wall:.1f} s.\n"
        f"Driver and scheduler: {1e3 * cost:.2f} ms of processor time to a shard.\n"
        f"At {REAL_SECONDS:g} s to a real shard, one core could feed about "
        f"{result['workers_fed']:,} workers. That is extrapolated, and leaves storage out."
    )


if __name__ == "__main__":
    main()
