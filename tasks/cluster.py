"""Running calls on a Dask cluster whose workers may join, leave or die."""

import itertools
import logging
import multiprocessing.resource_tracker
import pickle
import queue
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from lesion_core.errors import LesionError
from lesion_core.machine.gpus import gpus
from lesion_core.machine.limits import cores
from lesion_tasks.compute import Compute
from lesion_tasks.placement import Placement
from lesion_tasks.worker import WARNINGS, Expectations, packed, versions, wake

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)
# On a cluster, workers also die when their jobs expire or their nodes are taken away.
_MOST_DEATHS, _MOST_REMOTE_DEATHS = 4, 16
_POLL_SECONDS, _FETCH_SECONDS = 1, 60
_MORE_MEMORY = {
    "local": "Try fewer --workers",
    "scheduler": "Give each worker more, with `dask worker --memory-limit`",
    "slurm": "Raise `memory` in the cluster file",
    "kubernetes": "Raise the workers' memory in the manifest",
}
_GONE = "The Dask scheduler is gone. Run the command again: all finished work is kept."


class Died:
    """The result of a call whose worker died while it was running or queued there."""


class _Call(NamedTuple):
    tag: Any
    arguments: tuple[Any, ...]


class Cluster:
    """A Dask cluster that starts on first use. Every worker must be able to see `locations`."""

    def __init__(
        self, compute: Compute, locations: Sequence[str] = (), most: int | None = None
    ) -> None:
        self.compute, self.most = compute, most
        self.local = compute.kind == "local"
        self.expected = None if self.local else Expectations(versions(), tuple(locations))
        self._stack = ExitStack()
        self._starting: Future[Client] | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        if self._starting:
            self._starting.exception()
        self._stack.close()

    def start(self) -> None:
        """Start the cluster in the background, so that Prefect can start meanwhile."""
        if self._starting is None:
            multiprocessing.resource_tracker.ensure_running()  # it would unblock the signal below
            pool = self._stack.enter_context(ThreadPoolExecutor(1))
            self._starting = pool.submit(self._connect)

    def _connect(self) -> "Client":
        # Workers inherit this, so Ctrl-C reaches only the driver, which stops them in order.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        from lesion_tasks.launch import connect

        client = connect(self.compute, self._stack, self.most)
        if self.local:
            client.forward_logging("lesion_core", logging.INFO)
        else:
            client.subscribe_topic(WARNINGS, self._warn_once)
        return client

    def _warn_once(self, event: tuple[float, str]) -> None:
        if (message := event[1]) not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    @property
    def client(self) -> "Client":
        self.start()
        assert self._starting
        return self._starting.result()

    def threads(self) -> list[int]:
        """The number of threads of each connected worker."""
        with _scheduler_needed(self.client) as client:
            return list(client.nthreads().values())

    def ready_workers(self) -> tuple[dict[str, int], set[str]]:
        """Return the ready workers' threads by address, and the other workers' addresses."""
        with _scheduler_needed(self.client) as client:
            ready = client.sync(client.scheduler.ncores_running)
            # Wake workers that Dask has paused for memory.
            if others := client.nthreads().keys() - ready.keys():
                with suppress(KeyError):  # one of them has just left
                    client.run(wake, workers=list(others), on_error="ignore")
            return ready, others

    def memory_advice(self) -> str:
        """What to do when workers die for lack of memory."""
        return _MORE_MEMORY[self.compute.kind]

    def size(self) -> int:
        """How many workers there are, or may come."""
        return self.compute.most if self.compute.scales else max(1, len(self.threads()))

    def cores_and_gpus(self) -> tuple[int, int]:
        """Cores and GPUs, for estimates."""
        if self.local:
            return cores() if gpus() else min(cores(), self.compute.workers or cores()), len(gpus())
        if self.compute.scales:
            return self.size() * self.compute.options.get("cores", 1), 0
        return max(1, sum(self.threads())), 0

    def map(
        self,
        function: Callable[..., Any],
        arguments: Sequence[tuple[Any, ...]],
        done: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Run long calls, one to a worker at a time, and return their results in order."""
        # With fewer calls than local cores, each call gets several threads.
        threads = max(1, cores() // len(arguments)) if self.local and arguments else None
        threads = threads if threads and len(arguments) < self.size() else None
        calls, results, deaths = LongCalls(self, function, threads), {}, [0] * len(arguments)
        for index, call_arguments in enumerate(arguments):
            calls.submit(index, *call_arguments)
        for index, result in calls:
            if not isinstance(result, Died):
                results[index] = result
                done()
            elif deaths[index] + 1 < (_MOST_DEATHS if self.local else _MOST_REMOTE_DEATHS):
                deaths[index] += 1
                calls.submit(index, *arguments[index])
            else:
                raise LesionError(
                    f"Workers keep dying in {function.__name__}, perhaps for lack of memory. "
                    f"{self.memory_advice()}. All finished work is kept."
                )
        return [results[index] for index in range(len(arguments))]


class Calls:
    """Many short calls of one function, all sent to the scheduler at once.

    Iterating yields (tag, result) as calls end. More may be submitted meanwhile.
    """

    def __init__(
        self, cluster: Cluster, function: Callable[..., Any], threads: int | None = None
    ) -> None:
        self.cluster, self.function, self.threads = cluster, function, threads
        self._running: dict[Any, _Call] = {}  # by future
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._order = itertools.count()
        self._polled = time.monotonic()

    def submit(self, tag: Any, *arguments: Any) -> None:
        self._send(_Call(tag, arguments))

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        try:
            while self._unfinished():
                yield from self._results(self._wait())
        finally:
            self._close()

    def _unfinished(self) -> bool:
        return bool(self._running)

    def _close(self) -> None:
        if self._running:
            with suppress(Exception):
                self.cluster.client.cancel(list(self._running))

    def _send(self, call: _Call, worker: str | None = None) -> Any:
        with _scheduler_needed(self.cluster.client) as client:
            future = client.submit(
                pickle.loads,
                packed(self.function, call.arguments, self.cluster.expected, self.threads),
                key=f"{self.function.__name__}-{uuid.uuid4().hex}",
                priority=-next(self._order),
                workers=worker,
            )
        self._running[future] = call
        future.add_done_callback(self._ended.put)
        return future

    def _results(self, ended: list[Any]) -> Iterator[tuple[Any, Any]]:
        finished = [future for future in ended if future.status == "finished"]
        with _scheduler_needed(self.cluster.client) as client:
            values = dict(zip(finished, client.gather(finished), strict=True))
        for future in ended:
            result = values[future] if future in values else self._result(future)
            yield self._running.pop(future).tag, result

    def _result(self, future: Any, timeout: float | None = None) -> Any:
        from distributed import KilledWorker

        try:
            return future.result(timeout)
        except KilledWorker:
            return Died()
        except ImportError as error:
            if self.cluster.local:
                raise
            raise LesionError(
                f"A worker cannot load Lesionflow ({error}). Install the same version on every "
                "worker."
            ) from error

    def _poll_workers(self) -> bool:
        """Return whether any worker is ready for calls."""
        return bool(self.cluster.ready_workers()[0])

    def _wait(self) -> list[Any]:
        """Wait for some calls to end. Raise, rather than hang, without workers or a scheduler."""
        limit = self.cluster.compute.wait
        last_ready, warned = time.monotonic(), False
        while True:
            if time.monotonic() - self._polled >= _POLL_SECONDS:
                if self._poll_workers():
                    last_ready = time.monotonic()
                elif time.monotonic() - last_ready > limit:
                    raise LesionError(
                        f"The cluster has had no workers for {limit:g} seconds. Start some, or "
                        "raise `wait` in a --cluster file. All finished work is kept."
                    )
                elif not warned and time.monotonic() - last_ready > 5:
                    log.info("Waiting up to %g seconds for a worker.", limit)
                    warned = True
                self._polled = time.monotonic()
            with suppress(queue.Empty):
                ended = [self._ended.get(timeout=_POLL_SECONDS)]
                while not self._ended.empty():
                    ended.append(self._ended.get())
                ended = [future for future in dict.fromkeys(ended) if future in self._running]
                if any(future.status == "cancelled" for future in ended):
                    raise LesionError(_GONE)
                if ended:
                    return ended


class LongCalls(Calls):
    """Long calls of one function, each of which gets a worker to itself."""

    def __init__(
        self, cluster: Cluster, function: Callable[..., Any], threads: int | None = None
    ) -> None:
        super().__init__(cluster, function, threads)
        self._placement = Placement(cluster.client, function.__name__, self._send)
        self._orphans: set[Any] = set()  # futures whose worker has died

    def submit(self, tag: Any, *arguments: Any) -> None:
        self._placement.waiting.append(_Call(tag, arguments))

    def _unfinished(self) -> bool:
        return bool(self._running or self._placement.waiting)

    def _close(self) -> None:
        self._placement.close()
        super()._close()

    def _wait(self) -> list[Any]:
        self._poll_workers()
        return super()._wait()

    def _poll_workers(self) -> bool:
        ready, others = self.cluster.ready_workers()
        with _scheduler_needed(self.cluster.client):
            for worker, future in list(self._placement.placed.items()):
                if worker not in ready and worker not in others:
                    self._take_back(future, worker)
            self._placement.fill(ready)
            if not self.cluster.local:
                self._placement.ask_for_workers(min(ready.values(), default=1))
        return bool(ready)

    def _take_back(self, future: Any, worker: str) -> None:
        """Recover a call that is pinned to a lost worker. Dask would keep it waiting for ever."""
        if not _was_retired(self.cluster.client, worker):
            self._orphans.add(future)
            self._ended.put(future)
        elif not future.done():  # a planned exit does not count against the call
            log.info(
                "A worker left during %s, which starts again from its last checkpoint, if any. "
                "If this repeats with no progress, give workers a longer lifetime.",
                self.function.__name__,
            )
            self._placement.waiting.appendleft(self._running.pop(future))
            future.cancel()
        else:
            self._ended.put(future)
            return
        self._placement.free(future)

    def _results(self, ended: list[Any]) -> Iterator[tuple[Any, Any]]:
        for future in ended:
            if future in self._orphans and future.status != "error":
                result = Died()
            else:
                try:
                    with _scheduler_needed(self.cluster.client):
                        result = self._result(future, _FETCH_SECONDS)
                except TimeoutError:
                    if future.status == "error":  # the call itself raised TimeoutError
                        raise
                    self._ended.put(future)  # its worker may have died since, with the result
                    continue
            self._placement.free(future)
            yield self._running.pop(future).tag, result
            future.release()


def _was_retired(client: "Client", worker: str) -> bool:
    """Whether a lost worker shut down cleanly, as it does at the end of its lifetime."""
    events = [event for _, event in client.get_events(worker) if isinstance(event, dict)]
    removals = [event for event in events if event.get("action") == "remove-worker"]
    return bool(removals and removals[-1].get("expected"))


@contextmanager
def _scheduler_needed(client: "Client") -> Iterator["Client"]:
    """Turn Dask's many errors for a lost scheduler into one `LesionError`."""
    from distributed.comm import CommClosedError

    if client.status != "running":
        raise LesionError(_GONE)
    try:
        yield client
    except Exception as error:
        if client.status == "running" and not isinstance(error, CommClosedError):
            raise
        raise LesionError(_GONE) from error
