"""What runs on a Dask worker around each call into `lesion_core`."""

import logging
import math
import os
import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from lesion_core.errors import LesionError
from lesion_core.machine.gpus import device_fault

WARNINGS = "lesionflow-warnings"  # the topic of Dask's events that the driver prints
THREADS_VARIABLE = "LESION_THREADS"
_COMPARED = ("lesionflow", "numpy", "opencv-python-headless", "scikit-learn", "timm", "torch")
_one_at_a_time = threading.Lock()


class Expectations(NamedTuple):
    """The driver's package versions and data locations, which every worker must share."""

    versions: tuple[tuple[str, str], ...]
    locations: tuple[str, ...]


@cache
def versions() -> tuple[tuple[str, str], ...]:
    """Package versions without build tags, so that CPU and CUDA builds of one torch agree."""
    found = dict.fromkeys(_COMPARED, "(none)")
    for name in _COMPARED:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).split("+")[0]
    return tuple(found.items())


@cache
def check(expected: Expectations) -> None:
    from lesion_core.store.locations import exists

    worker = f"The worker on {socket.gethostname()}"
    for (name, ours), (_, theirs) in zip(versions(), expected.versions, strict=True):
        if ours != theirs:
            raise LesionError(
                f"{worker} has {name} {ours}, and this machine has {theirs}, so their results "
                "could differ. Install the same versions on both."
            )
    for url in expected.locations:
        try:
            cause = "" if exists(url) else "it is not there"
        except Exception as error:  # each storage library has errors of its own
            cause = type(error).__name__
        if cause:
            raise LesionError(
                f"{worker} cannot see {url} ({cause}). Mount it there at the same path, or use "
                "object storage and give the workers its credentials."
            )


def examine(expected: Expectations) -> None:
    """Run `check`, and test the GPU if there is one."""
    check(expected)
    if fault := device_fault():
        raise LesionError(f"On {socket.gethostname()}: {fault}")


def wake(dask_worker: Any) -> None:
    """Stop Dask from pausing this worker, unless it still has results to spill to disk."""
    # Networks cannot spill, so its memory would never fall. The limit at which it is killed stays.
    if not getattr(dask_worker.data, "fast", None):
        # With False in its place, Dask would never look at the worker again.
        dask_worker.memory_manager.memory_pause_fraction = math.inf


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def packed(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    expected: Expectations | None,
    threads: int | None,
) -> bytes:
    """Pickle a call so that unpickling runs it. Dask's task is then just `pickle.loads`."""
    # The scheduler neither traverses the arguments nor needs this package. A worker without the
    # package fails the task, whereas a message that it could not read would shut it down.
    return pickle.dumps(_Call(_call, (pickle.dumps((function, arguments)), expected, threads)))


def _call(payload: bytes, expected: Expectations | None, threads: int | None) -> Any:
    """Run calls one at a time, on all the worker's threads, so it holds one set of networks."""
    if expected:
        check(expected)

    import cv2
    from distributed import get_worker

    function, arguments = pickle.loads(payload)
    logging.getLogger("lesion_core").setLevel(logging.INFO)
    cv2.setNumThreads(1)  # images run in parallel instead
    threads = threads or int(os.environ.get(THREADS_VARIABLE, get_worker().state.nthreads))
    with _one_at_a_time:
        if expected and (fault := device_fault()):
            get_worker().log_event(WARNINGS, f"On {socket.gethostname()}: {fault}")
        return function(*arguments, threads=threads)
