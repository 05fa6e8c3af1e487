"""What runs on a Dask worker around each call into `lesion_core`."""

import logging
import os
import pickle
import socket
import threading
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from lesion_core.errors import LesionError

THREADS_VARIABLE = "LESION_THREADS"
_COMPARED = ("lesionflow", "numpy", "opencv-python-headless", "scikit-learn", "timm", "torch")
_one_at_a_time = threading.Lock()


class Expectations(NamedTuple):
    """What the driver has, and so every worker must."""

    versions: tuple[tuple[str, str], ...]
    locations: tuple[str, ...]


@cache
def versions() -> tuple[tuple[str, str], ...]:
    """Without build tags, so that CPU and CUDA builds of one torch agree."""
    return tuple((name, metadata.version(name).split("+")[0]) for name in _COMPARED)


@cache
def check(expected: Expectations) -> None:
    from lesion_core.catalog.sources import exists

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


def call(payload: bytes, expected: Expectations | None, threads: int | None) -> Any:
    """Calls take turns, each with all the worker's threads, so that it holds one set of networks.

    The payload is opaque to the scheduler, which would otherwise walk through it.
    """
    import cv2
    from distributed import get_worker

    if expected:
        check(expected)
    function, arguments = pickle.loads(payload)
    logging.getLogger("lesion_core").setLevel(logging.INFO)
    cv2.setNumThreads(1)  # images run side by side instead
    threads = threads or int(os.environ.get(THREADS_VARIABLE, get_worker().state.nthreads))
    with _one_at_a_time:
        return function(*arguments, threads=threads)
