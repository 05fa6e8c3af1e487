"""Progress on standard error: a bar on a terminal, and now and then a line in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)
_EVERY = 10.0


@contextmanager
def progress(
    title: str, also: Callable[[float], object] = lambda share: None
) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes (done, total). `also` gets the share done every few seconds."""
    console, last = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    shown = console.is_terminal
    bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
    task = bar.add_task(title, total=None)

    def update(done: int, total: int) -> None:
        nonlocal last
        bar.update(task, completed=done, total=total)
        if done >= total or time.monotonic() - last > _EVERY:
            last = time.monotonic()
            also(done / max(total, 1))
            if not shown:
                log.info("%s: %s of %s.", title, f"{done:,}", f"{total:,}")

    with bar if shown else nullcontext():
        yield update
