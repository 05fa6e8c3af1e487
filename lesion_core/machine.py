"""What this machine has: folders to write in, cores, memory and GPUs."""

import gc
import logging
import os
import resource
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs

from lesion_core.errors import LesionError

In = TypeVar("In")
Out = TypeVar("Out")

log = logging.getLogger(__name__)
_CACHE_PARTS = {
    "checked",
    "converted",
    "libraries",
    "locks",
    "names",
    "prefect",
    "servers",
    "weights",
}
_IN_MEMORY = {"ramfs", "tmpfs"}
_ON_NETWORK = {"beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "smb3"}
_GPU_TRIAL = "import sys, lesion_core.machine as machine; sys.exit(machine._kernel_fault())"
_GPU_TRIAL_SECONDS = 300
_trying_gpus = threading.Lock()


def cache_folder(*parts: str) -> Path:
    """A folder for things that can be made again, such as converted networks.

    Other users cannot enter it, since it also holds trained weights and the logs of runs.
    """
    chosen = os.environ.get("LESION_CACHE")
    root = Path(chosen or platformdirs.user_cache_dir("lesionflow")).absolute()
    if not chosen and not _can_write(root):
        root = _spare_folder(tempfile.gettempdir())
    folder = root.joinpath(*parts)
    if not _can_write(folder):
        raise LesionError(
            f"Cannot write to the cache folder {folder}. Set LESION_CACHE to a folder of your own."
        )
    root.mkdir(0o700, parents=True, exist_ok=True)
    _close_cache(root, ours=not chosen)
    folder.mkdir(parents=True, exist_ok=True)
    if parts:
        close_to_others(root / parts[0])
    return folder


def database_folder(*parts: str) -> Path:
    """Like `cache_folder`, but on a local disk: SQLite's log fails on network file systems."""
    folder = cache_folder(*parts)
    if file_system(folder) in _ON_NETWORK and not any(folder.glob("*.db")):
        folder = _spare_folder("/var/tmp").joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def scratch_folder() -> Path:
    """A folder for large temporary files. Where /tmp is in memory, they count against a limit."""
    for folder in map(Path, (tempfile.gettempdir(), "/var/tmp")):
        if os.access(folder, os.W_OK) and file_system(folder) not in _IN_MEMORY:
            return folder
    return cache_folder()


def close_to_others(path: Path) -> None:
    """Take away the rights of the group and of other users, where the file system has any."""
    with suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


def move_unwritable_folders() -> None:
    """Point Prefect, matplotlib and the hub into the cache, where they cannot use their usual
    folders. They read these variables on import."""
    if os.path.expanduser("~") == "~":  # a user with neither HOME nor an entry in /etc/passwd
        os.environ["HOME"] = str(_spare_folder(tempfile.gettempdir()))

    def usual(variable: str, default: Path | str) -> Path:
        return Path(os.path.expanduser(os.environ.get(variable) or default))

    caches = usual("XDG_CACHE_HOME", "~/.cache")
    hub = usual("HF_HOME", caches / "huggingface")
    # Each variable, the folder that it stands for, and files that are still worth reading there.
    for variable, default, kept in (
        ("PREFECT_HOME", "~/.prefect", "profiles.toml"),
        ("MPLCONFIGDIR", usual("XDG_CONFIG_HOME", "~/.config") / "matplotlib", None),
        ("MPLCONFIGDIR", caches / "matplotlib", None),
        ("HF_HUB_CACHE", hub / "hub", "models--*"),
        ("HF_XET_CACHE", hub / "xet", None),
    ):
        folder = usual(variable, default)
        # Prefect makes its folder, but not the folders above it.
        usable = _can_write(folder) and (variable != "PREFECT_HOME" or folder.parent.is_dir())
        if not usable and not (kept and os.access(folder, os.R_OK) and any(folder.glob(kept))):
            os.environ[variable] = str(cache_folder("libraries", variable.lower()))


def _can_write(folder: Path) -> bool:
    """Whether this folder can be written to, or made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def _spare_folder(parent: str) -> Path:
    """This user's own folder in one that all users share, where another may have taken the name."""
    folder = Path(parent, f"lesionflow-user-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if not folder.is_symlink() and folder.stat().st_uid == os.getuid():
            close_to_others(folder)
            return folder
    raise LesionError(
        f"Cannot use {folder} as a cache. Set LESION_CACHE to a folder of your own on a local disk."
    )


@cache
def _close_cache(root: Path, ours: bool) -> None:
    """Close what an earlier version left open. LESION_CACHE may name a folder that has other
    uses, such as /tmp: then only our own parts of it are closed."""
    names = set(os.listdir(root))
    for name in names & _CACHE_PARTS:
        close_to_others(root / name)
    if ours or (names <= _CACHE_PARTS and not root.stat().st_mode & stat.S_ISVTX):
        close_to_others(root)


class _Mount(NamedTuple):
    top: Path  # the folder of the file system that is mounted
    point: Path
    kind: str
    options: list[str]


def _mounts(proc: Path) -> Iterator[_Mount]:
    for line in _read(proc / "mountinfo").splitlines():
        before, after = (half.split(" ") for half in line.split(" - ", 1))
        top, point = (Path(name.replace("\\040", " ")) for name in before[3:5])
        yield _Mount(top, point, after[0], after[2].split(","))


def file_system(path: Path, proc: Path = Path("/proc/self")) -> str | None:
    """The kind of file system that holds a path, such as "ext4" or "nfs"; None off Linux."""
    kinds = {mount.point: mount.kind for mount in _mounts(proc)}
    path = path.resolve()
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), None)


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, since all their limits hold."""
    lines = (line.split(":", 2) for line in _read(proc / "cgroup").splitlines())
    groups = {name: Path(path) for _, names, path in lines for name in names.split(",")}
    for mount in _mounts(proc):
        if mount.kind == "cgroup2" or (mount.kind == "cgroup" and controller in mount.options):
            group = groups.get("" if mount.kind == "cgroup2" else controller, mount.top)
            inside = group.relative_to(mount.top) if group.is_relative_to(mount.top) else Path()
            yield from (mount.point / folder for folder in (inside, *inside.parents))


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def cores(proc: Path = Path("/proc/self")) -> int:
    """How many this process may use: a container sees more cores than its quota allows."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _cgroups("cpu", proc):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match " ".join(_read(group / name) for name in files).split():
            case [quota, period] if quota.isdigit():  # no limit is "max" or "-1"
                counts.append(-(-int(quota) // int(period)))
    return min(count or 1 for count in counts)


def memory(proc: Path = Path("/proc/self")) -> int:
    """How many bytes this process and its children may use."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_RSS)[1])  # SLURM sets it to the job's memory
    for group in _cgroups("memory", proc):
        files = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits += [int(text) for name in files if (text := _read(group / name)).isdigit()]
    return min(limit for limit in limits if limit > 0)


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
def visible_gpus() -> tuple[str, ...]:
    """The visible NVIDIA devices, found without the seconds that importing torch takes."""
    if not shutil.which("nvidia-smi"):
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in visible.split(",") if name not in ("", "-1"))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return tuple(listed.stdout.split()) if listed.returncode == 0 else ()


def gpus() -> tuple[str, ...]:
    """The visible devices on which torch can run. Where there are any, trying takes seconds."""
    return tuple(name for name in visible_gpus() if name not in gpu_faults())


def gpu_faults() -> dict[str, str]:
    """For each visible device on which torch cannot run, a message. Each is logged once."""
    with _trying_gpus:
        return _gpu_faults()


@cache
def _gpu_faults() -> dict[str, str]:
    names = visible_gpus()
    causes = map_ahead(_try_gpu, names, min(len(names), cores()) or 1, len(names))
    found = zip(names, causes, strict=True)
    faults = {name: _unusable(name, cause) for name, cause in found if cause}
    for message in faults.values():
        log.warning("%s", message)
    return faults


def _try_gpu(name: str) -> str | None:
    """In a process of its own, so that the driver holds neither torch nor the GPU's memory."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _GPU_TRIAL],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": name},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_GPU_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "it does not answer"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"


def _kernel_fault() -> str | None:
    """Why torch cannot run on the first visible device. It calls a device available even when it
    has no kernels for it, so only running some can tell."""
    import torch

    try:
        ones = torch.ones(1, 3, 8, 8, device="cuda")
        (torch.nn.functional.conv2d(ones, ones) @ ones[..., :1, :]).sum().item()
    except (AssertionError, RuntimeError) as error:  # a CPU build raises the first
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _unusable(name: str, cause: str) -> str:
    return (
        f"torch cannot use GPU {name} ({cause.rstrip('.')}), so the work runs without it. Install "
        "a CUDA build of torch that suits the GPU and its driver, or hide it with "
        "CUDA_VISIBLE_DEVICES."
    )


def has_bfloat16(kind: str) -> bool:
    """Whether torch's "cuda" or "cpu" does it natively; emulation is slower than float32."""
    import torch

    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@cache
def device_fault() -> str | None:
    """A message, if this process has a GPU on which torch cannot run. It is logged once."""
    if not visible_gpus() or not (cause := _kernel_fault()):
        return None
    log.warning("%s", message := _unusable(visible_gpus()[0], cause))
    return message


def device() -> str:
    """Where torch would run here: "cuda" or "cpu"."""
    return "cuda" if visible_gpus() and not device_fault() else "cpu"
