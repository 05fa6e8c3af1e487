"""Fanning shards out, and finding the image that kills its worker."""

from collections.abc import Callable, Iterator, Sequence

from lesion_core.errors import LesionError
from lesion_core.extraction.plan import Shard
from lesion_core.extraction.shard import ShardResult, run_shard
from lesion_core.extraction.tables import record_crash
from lesion_core.store.workspace import Workspace
from lesion_tasks.cluster import Calls, Cluster, Died

CRASH = "it kills the worker that reads it"
_TRIALS, _MOST_GUILTY = 2, 3
_ALL_DIE = (
    "Workers die on every image, perhaps for lack of memory. {}, and run "
    "`lesion doctor`. All finished work is kept."
)


def fan_out(
    cluster: Cluster, shards: Sequence[Shard], work: Callable[..., ShardResult] = run_shard
) -> Iterator[ShardResult]:
    """Run shards on the cluster, and yield their results as they finish."""
    # When a worker dies, each of its shards is bisected down to single images. An image is blamed
    # only if it also kills workers when the cluster runs nothing else.
    calls, suspects = Calls(cluster, work), []
    deaths, limit = 0, 40 * cluster.size()  # in a row: enough to halve a shard down to one image
    any_survived = False
    for shard in shards:
        calls.submit(shard, shard)
    for shard, result in calls:
        deaths = deaths + 1 if isinstance(result, Died) else 0
        if not deaths:
            any_survived = True
            yield result
        elif len(shard.items) == 1:
            suspects.append(shard)
        else:
            middle = len(shard.items) // 2
            for items in (shard.items[:middle], shard.items[middle:]):
                calls.submit(half := shard._replace(items=items), half)
        if deaths > limit:
            raise LesionError(_ALL_DIE.format(cluster.memory_advice()))
    guilty: list[Shard] = []
    for shard in suspects:
        if result := _run_alone(calls, shard):
            any_survived = True
            yield result
        elif len(guilty := [*guilty, shard]) > _MOST_GUILTY and not any_survived:
            raise LesionError(_ALL_DIE.format(cluster.memory_advice()))
    for shard in guilty:
        content = shard.items[0].file.content
        record_crash(Workspace(shard.workspace), content, CRASH)
        yield ShardResult([], {content: CRASH}, {})


def _run_alone(calls: Calls, shard: Shard) -> ShardResult | None:
    for _ in range(_TRIALS):
        calls.submit(None, shard)
        ((_, result),) = calls
        if not isinstance(result, Died):
            return result
    return None
