"""Quotas, folders, GPUs and systems other than the usual."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LESION, lesion

from lesion_core.errors import LesionError
from lesion_core.machine import folders, limits

NO_FOLDER = f"{os.devnull}/home"  # not even root can make it
GIB = 1 << 30


def python(code, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "files",
    [
        {  # version 2, with the limits on a group above ours
            "cgroup": "0::/job/step",
            "mountinfo": "1 0 0:1 / HERE/v2 rw shared:4 - cgroup2 cgroup2 rw",
            "v2/job/cpu.max": "250000 100000",
            "v2/job/memory.max": str(GIB),
            "v2/job/step/cpu.max": "max 100000",
            "v2/job/step/memory.max": "max",
        },
        {  # version 1, in a container that has only its own group mounted
            "cgroup": "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a/inner",
            "mountinfo": "1 0 0:1 /docker/a HERE/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
            "2 0 0:2 /docker/a HERE/memory rw - cgroup cgroup rw,memory",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/inner/cpu.cfs_quota_us": "300000",
            "cpu/inner/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": str(GIB),
        },
    ],
)
def test_quotas_of_either_cgroup_version_hold_at_any_depth(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert limits.cores(tmp_path) == 64 and limits.memory(tmp_path) > GIB
    write(tmp_path, {name: text.replace("HERE", str(tmp_path)) for name, text in files.items()})
    assert (limits.cores(tmp_path), limits.memory(tmp_path)) == (3, GIB)


def test_the_nearest_mount_gives_the_file_system(tmp_path):
    mounts = "1 0 0:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 / /our\\040lab rw - nfs4 host:/ rw"
    write(tmp_path, {"mountinfo": mounts})
    kinds = [limits.file_system_type(Path(name), tmp_path) for name in ("/our lab/cache", "/our")]
    assert kinds == ["nfs4", "ext4"]


@pytest.mark.parametrize(("other", "expected"), [("weights", 0o700), ("the user's own", 0o755)])
def test_an_open_cache_is_closed_but_not_a_folder_with_other_uses(
    tmp_path, monkeypatch, other, expected
):
    for folder in (tmp_path, tmp_path / "servers", tmp_path / other):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    monkeypatch.setenv("LESION_CACHE", str(tmp_path))
    assert mode(folders.cache_folder("names")) == mode(tmp_path / "servers") == 0o700
    assert mode(tmp_path) == mode(tmp_path / other) == expected


def test_a_cache_that_cannot_be_made_says_what_to_do(monkeypatch):
    monkeypatch.setenv("LESION_CACHE", NO_FOLDER)
    with pytest.raises(LesionError, match="Set LESION_CACHE"):
        folders.cache_folder("weights")
    assert "lesionflow" in lesion("--version").stdout


def test_without_a_home_every_library_has_a_folder_and_none_complains(tmp_path):
    unset = "LESION_CACHE PREFECT_HOME MPLCONFIGDIR HF_HOME HF_HUB_CACHE XDG_CACHE_HOME"
    done = python(
        "import lesion_core.machine.folders, huggingface_hub.constants\n"
        "import matplotlib, prefect.context\n"
        "print(lesion_core.machine.folders.cache_folder(), huggingface_hub.constants.HF_HUB_CACHE,"
        " matplotlib.get_cachedir(), prefect.context.get_settings_context().settings.home)",
        **dict.fromkeys(unset.split(), "") | {"HOME": NO_FOLDER, "TMPDIR": str(tmp_path)},
    )
    cache, *others = map(Path, done.stdout.split())
    assert not done.stderr and cache.parent == tmp_path and mode(cache) == 0o700
    assert [folder.is_dir() and folder.is_relative_to(cache) for folder in others] == [True] * 3


@pytest.mark.parametrize(
    ("code", "start"),
    [
        (LESION[-1], "Lesionflow does not run"),
        ("import lesion_flows", "ImportError: Lesionflow does not run"),
    ],
)
def test_windows_is_refused_before_anything_fails_there(code, start):
    windows = "import sys, typer; sys.platform = 'win32'; sys.modules['resource'] = None"
    done = python(f"{windows}; {code}")
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and last.startswith(start) and "WSL" in last
    assert ("Traceback" in done.stderr) == start.startswith("ImportError")


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """nvidia-smi lists a GPU that no machine has."""
    write(tmp_path, {"nvidia-smi": "#!/bin/sh\necho 99"})
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_gpu_that_torch_cannot_use_is_named_once_and_leaves_every_core_working(unusable_gpu):
    done = python(
        "import json, sys; from lesion_core.machine import gpus as machine\n"
        "from lesion_tasks import doctor; from lesion_tasks.cluster import Cluster, Compute\n"
        "with Cluster(Compute()) as cluster:\n"
        "    found = [len(cluster.threads()), cluster.cores_and_gpus()]\n"
        "try: doctor._devices()\n"
        "except Exception as error: print(json.dumps([*found, 'torch' in sys.modules, str(error)]))"
    )
    workers, power, has_torch, fault = json.loads(done.stdout)
    assert workers == max(1, min(limits.cores(), limits.memory() // (2 * GIB)))
    assert power == [limits.cores(), 0] and not has_torch
    assert fault.startswith("torch cannot use GPU 99 (") and done.stderr == f"{fault}\n"


def test_a_gpu_that_torch_calls_available_must_also_run_a_kernel(unusable_gpu):
    done = python(
        "import torch; torch.cuda.is_available = lambda: True\n"
        "from lesion_core.machine.gpus import device; print(device(), device())",
        CUDA_VISIBLE_DEVICES="99",
    )
    assert done.stdout == "cpu cpu\n" and done.stderr.count("torch cannot use GPU 99") == 1


def test_a_run_with_nothing_to_do_tries_no_gpu(trained, unusable_gpu, tmp_path, monkeypatch):
    write(tmp_path, {"site/torch.py": f"open({str(tmp_path / 'imported')!r}, 'w')"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    for command in ("status", "extract"):
        lesion(command, "-w", trained.workspace)
    assert not (tmp_path / "imported").exists()
