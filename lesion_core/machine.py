"""What this machine has: a cache folder, cores and GPUs."""

import gc
import os
import shutil
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import platformdirs

In = TypeVar("In")
Out = TypeVar("Out")


def cache_folder(*parts: str) -> Path:
    """A folder on local disk for things that can be made again, such as converted networks."""
    root = os.environ.get("LESION_CACHE") or platformdirs.user_cache_dir("lesionflow")
    folder = Path(root, *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cores() -> int:
    """Those that this process may use: a container sees more cores than its quota allows."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count or 1, -(-quota // period))
    return count or 1


def collect_less_often() -> None:
    """Imports make millions of lasting objects, which Python's collector would keep visiting."""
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
    """`map` on threads, which get at most `ahead` results in front of their reader."""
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


@cache
def gpus() -> tuple[str, ...]:
    """The visible NVIDIA devices, found without the seconds that importing torch takes."""
    if not shutil.which("nvidia-smi"):
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in visible.split(",") if name not in ("", "-1"))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return tuple(listed.stdout.split()) if listed.returncode == 0 else ()


def has_bfloat16(kind: str) -> bool:
    """Whether torch's "cuda" or "cpu" does it natively; emulation is slower than float32."""
    import torch

    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@cache
def device() -> str:
    """Where torch would run here: "cuda" or "cpu"."""
    if not gpus():
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
