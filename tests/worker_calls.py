"""Calls for real Dask workers, which import this module."""

import os
import time
from pathlib import Path

import numpy as np
from distributed import get_worker

_held = []


def _until(condition):
    deadline = time.monotonic() + 90
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert condition(), "timed out"


def meet(folder, count, threads):
    """Ends only once `count` processes are in it at the same time."""
    Path(folder, str(os.getpid())).touch()
    _until(lambda: len(os.listdir(folder)) >= count)
    return os.getpid(), threads


def hold(megabytes, threads):
    """Keep memory that Dask cannot spill, as a network does, until Dask has seen it."""
    _held.append(np.ones(megabytes << 20, np.uint8))
    time.sleep(5 * get_worker().memory_manager.memory_monitor_interval)
    return os.getpid()


def get_paused(threads):
    worker = get_worker()
    missing = 0.85 * worker.memory_manager.memory_limit - worker.monitor.get_process_memory()
    _held.append(np.ones(int(missing), np.uint8))
    # The driver may wake it before this thread looks.
    manager = worker.memory_manager
    _until(lambda: worker.status.name == "paused" or manager.memory_pause_fraction > 1)
    return os.getpid()


def read_training_images(megabytes, threads):
    from lesion_core.learning.networks.disk_array import DiskArray

    shape = (512, 512, 4)
    images = (np.full(shape, number % 256, np.uint8) for number in range(megabytes))
    stored = DiskArray(images, shape, np.uint8)
    found = [int(stored[number].max()) for number in range(len(stored))]
    hold(0, threads)
    return found


def die(threads):
    os._exit(1)
