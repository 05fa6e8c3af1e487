"""The cores and memory that this process may use, and the file systems that it sees."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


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


def file_system_type(path: Path, proc: Path = Path("/proc/self")) -> str | None:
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
    """The number of cores that this process may use, within any container's quota."""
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
