"""Giving each long call a worker to itself.

A call takes all of a worker's threads, but Dask counts it as one. Left to itself, Dask would put
four long calls on a worker with four threads, where they take turns, and start no other worker.
"""

import uuid
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Client, Future

_MOST_PLACEHOLDERS = 2048
_NO_WORKER_HAS = {"lesionflow-placeholder": 1}


class Placement:
    """A queue of calls waiting for a free worker. `send(call, worker)` submits one."""

    def __init__(self, client: "Client", name: str, send: Callable[[Any, str], "Future"]) -> None:
        self.client, self.name, self.send = client, name, send
        self.waiting = deque[Any]()
        self.placed: dict[str, Future] = {}  # by the worker's address
        self._placeholders: list[Future] = []

    def fill(self, threads: Mapping[str, int]) -> None:
        """Send waiting calls to the free ones among these workers."""
        free = [worker for worker in threads if worker not in self.placed]
        if len(free) > len(self.waiting) > 0:
            tasks = self.client.processing()  # others may use the cluster too
            free.sort(key=lambda worker: len(tasks.get(worker, ())))
        for worker in free[: len(self.waiting)]:
            del self._placeholders[-1:]  # first, so that the scheduler never sees too many tasks
            self.placed[worker] = self.send(self.waiting.popleft(), worker)

    def free(self, future: "Future") -> None:
        self.placed = {
            worker: other for worker, other in self.placed.items() if other is not future
        }

    def ask_for_workers(self, threads_each: int) -> None:
        """Make an adaptive cluster scale up for the waiting calls."""
        # Dask starts a thread for each task, so submit one unrunnable placeholder for each thread
        # wanted. They carry the calls' name, by which Dask judges if a worker is worthwhile.
        calls = len(self.waiting) + len(self.placed) if self.waiting else 0
        wanted = max(0, min(calls * threads_each - len(self.placed), _MOST_PLACEHOLDERS))
        del self._placeholders[wanted:]
        if missing := range(wanted - len(self._placeholders)):
            keys = [f"{self.name}-{uuid.uuid4().hex}" for _ in missing]
            self._placeholders += self.client.map(int, missing, key=keys, resources=_NO_WORKER_HAS)

    def close(self) -> None:
        self._placeholders.clear()
