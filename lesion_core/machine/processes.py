"""Small helpers for threads and child processes."""

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def collect_less_often() -> None:
    """Run the garbage collector less often, as imports create millions of long-lived objects."""
    gc.set_threshold(200_000, 20, 100)


def exit_with_parent() -> None:
    """End this process when the pipe on its standard input closes, however the parent died."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def map_ahead(
    function: Callable[[In], Out], items: Iterable[In], threads: int, ahead: int
) -> Iterator[Out]:
    """Like `map`, on threads that compute at most `ahead` results before they are read."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        futures = deque[Future[Out]]()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > ahead:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
