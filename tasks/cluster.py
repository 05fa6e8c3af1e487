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
from typing import TYPE_CHECKING, Any

from lesion_core.errors import LesionError
from lesion_core.machine import cores, gpus
from lesion_tasks.compute import Compute
from lesion_tasks.worker import Expectations, packed, versions

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)
_MOST_DEATHS = 3
_GONE = "The Dask scheduler is gone. All finished work is kept."


class Died:
    """In place of a result: the worker died while this call was running or waiting there."""


class Cluster:
    """Nothing starts until it is needed. `locations` are what every worker must be able to see."""

    def __init__(
        self, compute: Compute, locations: Sequence[str] = (), most: int | None = None
    ) -> None:
        self.compute, self.most = compute, most
        self.local = compute.kind == "local"
        self.expected = None if self.local else Expectations(versions(), tuple(locations))
        self._stack = ExitStack()
        self._starting: Future[Client] | None = None

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        if self._starting:
            self._starting.exception()
        self._stack.close()

    def start(self) -> None:
        """In the background, so that Prefect can start meanwhile."""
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
        return client

    @property
    def client(self) -> "Client":
        self.start()
        assert self._starting
        return self._starting.result()

    def threads(self) -> list[int]:
        """Of each worker that is there now."""
        with _scheduler_needed(self.client) as client:
            return list(client.nthreads().values())

    def size(self) -> int:
        """How many workers there are, or may come."""
        return self.compute.most if self.compute.scales else max(1, len(self.threads()))

    def power(self) -> tuple[int, int]:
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
        """Results in order. With fewer calls than local cores, each gets several."""
        threads = max(1, cores() // len(arguments)) if self.local and arguments else None
        threads = threads if threads and len(arguments) < self.size() else None
        calls, results, deaths = Calls(self, function, threads), {}, [0] * len(arguments)
        for at, own in enumerate(arguments):
            calls.submit(at, *own)
        for at, result in calls:
            if not isinstance(result, Died):
                results[at] = result
                done()
            elif (count := deaths[at] + 1) < _MOST_DEATHS + len(arguments):
                deaths[at] = count
                calls.submit(at, *arguments[at])
            else:
                raise LesionError(
                    f"Workers keep dying in {function.__name__}, perhaps for lack of memory. "
                    "Try fewer --workers. All finished work is kept."
                )
        return [results[at] for at in range(len(arguments))]


class Calls:
    """Calls of one function. Iterating gives (tag, result) as they end; more may be added."""

    def __init__(
        self, cluster: Cluster, function: Callable[..., Any], threads: int | None = None
    ) -> None:
        self.cluster, self.function, self.threads = cluster, function, threads
        self._running: dict[Any, tuple[Any, Any]] = {}
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._order = itertools.count()

    def submit(self, tag: Any, *arguments: Any) -> None:
        with _scheduler_needed(self.cluster.client) as client:
            future = client.submit(
                pickle.loads,
                packed(self.function, arguments, self.cluster.expected, self.threads),
                key=f"{self.function.__name__}-{uuid.uuid4().hex}",
                priority=-next(self._order),
            )
        self._running[future.key] = tag, future
        future.add_done_callback(self._ended.put)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        from distributed import KilledWorker

        try:
            while self._running:
                ended = self._wait()
                finished = [future for future in ended if future.status == "finished"]
                with _scheduler_needed(self.cluster.client) as client:
                    values = client.gather(finished)
                results = dict(zip((future.key for future in finished), values, strict=True))
                for future in ended:
                    try:
                        result = results[future.key] if future.key in results else future.result()
                    except KilledWorker:
                        result = Died()
                    except ImportError as error:
                        if self.cluster.local:
                            raise
                        raise LesionError(
                            f"A worker cannot load Lesionflow ({error}). Install the same version "
                            "on every worker."
                        ) from error
                    yield self._running.pop(future.key)[0], result
        finally:
            if self._running:
                with suppress(Exception):
                    self.cluster.client.cancel([future for _, future in self._running.values()])

    def _wait(self) -> list[Any]:
        """The calls that have ended. No workers, or no scheduler, is an error and not a hang."""
        limit = self.cluster.compute.wait
        manned, warned = time.monotonic(), False
        while True:
            with suppress(queue.Empty):
                ended = [self._ended.get(timeout=2)]
                while not self._ended.empty():
                    ended.append(self._ended.get())
                if all(future.status != "cancelled" for future in ended):
                    return ended
                raise LesionError(_GONE)
            if self.cluster.threads():
                manned = time.monotonic()
            elif time.monotonic() - manned > limit:
                raise LesionError(
                    f"The cluster has had no workers for {limit:g} seconds. Start some, or raise "
                    "`wait` in a --cluster file. All finished work is kept."
                )
            elif not warned and time.monotonic() - manned > 5:
                log.info("Waiting up to %g seconds for a worker.", limit)
                warned = True


@contextmanager
def _scheduler_needed(client: "Client") -> Iterator["Client"]:
    """Dask has many errors for a lost scheduler."""
    from distributed.comm import CommClosedError

    if client.status != "running":
        raise LesionError(_GONE)
    try:
        yield client
    except Exception as error:
        if client.status == "running" and not isinstance(error, CommClosedError):
            raise
        raise LesionError(_GONE) from error
