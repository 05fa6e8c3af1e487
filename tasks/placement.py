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
    """Calls wait here until a worker is free. `send(call, worker)` submits one to that worker."""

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
        self.placed = {worker: own for worker, own in self.placed.items() if own is not future}

    def ask_for_workers(self, threads_each: int) -> None:
        """An adaptive cluster starts a thread for each task that its scheduler holds. So the
        scheduler gets a task that can never run for each thread that the calls would take.

        They have the calls' name, by which Dask judges whether they last long enough to be worth
        a worker.
        """
        calls = len(self.waiting) + len(self.placed) if self.waiting else 0
        wanted = max(0, min(calls * threads_each - len(self.placed), _MOST_PLACEHOLDERS))
        del self._placeholders[wanted:]
        if missing := range(wanted - len(self._placeholders)):
            keys = [f"{self.name}-{uuid.uuid4().hex}" for _ in missing]
            self._placeholders += self.client.map(int, missing, key=keys, resources=_NO_WORKER_HAS)

    def close(self) -> None:
        self._placeholders.clear()
