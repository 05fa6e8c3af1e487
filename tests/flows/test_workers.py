"""Real Dask workers, started as a user, the manifest or a SLURM job would start them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
import worker_calls
import yaml
from distributed import LocalCluster
from helpers import ROOT, marked, wait_for

from lesion_core.errors import LesionError
from lesion_core.learning.networks.disk_array import DiskArray
from lesion_tasks.cluster import Calls, Cluster
from lesion_tasks.compute import Compute
from lesion_tasks.launch import manifest_for_run

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
LARGE_NODE = """
import os, psutil, resource
os.sched_getaffinity = lambda pid: set(range(64))
os.process_cpu_count = lambda: 64
psutil.Process.cpu_affinity = lambda self: list(range(64))
resource.setrlimit(resource.RLIMIT_RSS, (8 << 30, 8 << 30))
"""
SLURM = {
    "sbatch": """
        [ "$1" = --test-only ] && exit
        script=$(cat "$1")
        setsid bash -c "$script" >/dev/null 2>&1 &
        echo Submitted batch job $!""",
    "scancel": "kill -9 -- -$1; exit 0",
}


@pytest.fixture(autouse=True)
def _workers_find_the_calls_and_are_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("LESION_TEST_MARK", str(tmp_path))
    yield
    for process in marked(tmp_path):
        if "resource_tracker" not in " ".join(process.info["cmdline"]):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def dask():
    with LocalCluster(n_workers=0, threads_per_worker=4, processes=True, **LOOPBACK) as cluster:
        yield cluster


@pytest.fixture
def cluster(dask):
    with Cluster(Compute(kind="scheduler", address=dask.scheduler_address, wait=90)) as ours:
        yield ours


@pytest.fixture
def meeting(tmp_path):
    (folder := tmp_path / "meeting").mkdir()
    return folder


def start_worker(dask, *arguments, **variables):
    command = [sys.executable, "-m", *arguments, "--host=127.0.0.1"]
    environment = os.environ | variables | {"DASK_SCHEDULER_ADDRESS": dask.scheduler_address}
    command.append("--dashboard-address=127.0.0.1:0")
    return subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)


def test_four_long_calls_bring_four_workers_to_an_adaptive_cluster(dask, cluster, meeting):
    dask.adapt(minimum=0, maximum=8, target_duration="1s")
    results = cluster.map(worker_calls.meet, [(meeting, 4)] * 4)
    assert len({pid for pid, _ in results}) == 4 and {threads for _, threads in results} == {4}
    assert max(entry.get("n", 0) for _, entry in dask._adaptive.log) < 8
    wait_for(lambda: not dask.scheduler.tasks)


def test_a_long_call_outlives_a_worker_that_dies_and_one_that_retires(dask, cluster, meeting):
    dask.scale(1)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(cluster.map, worker_calls.meet, [(meeting, 3)])
        psutil.Process(int(wait_for(lambda: os.listdir(meeting))[0])).kill()
        wait_for(lambda: len(os.listdir(meeting)) == 2)
        cluster.client.retire_workers(list(cluster.client.nthreads()), close_workers=False)
        start_worker(dask, "dask", "worker", "--nthreads=2", "--no-nanny")
        assert result.result(120)[0][1] == 2


def test_a_call_that_always_kills_its_worker_is_an_error(monkeypatch):
    monkeypatch.setattr("lesion_tasks.cluster._MOST_DEATHS", 2)
    with Cluster(Compute(workers=1)) as local, pytest.raises(LesionError, match="keep dying"):
        local.map(worker_calls.die, [()])


def test_a_worker_that_dask_pauses_for_memory_goes_on(dask, cluster):
    start_worker(dask, "dask", "worker", "--nthreads=1", "--memory-limit=500MB")
    calls = Calls(cluster, worker_calls.get_paused)
    calls.submit(None)
    ((_, pid),) = calls
    assert cluster.map(worker_calls.hold, [(0,)]) == [pid]


@pytest.mark.parametrize("as_written", [True, False])
def test_a_pod_on_a_large_node_may_use_its_memory(dask, cluster, tmp_path, as_written):
    file = ROOT / "deployments/kubernetes/dask-cluster.yaml"
    manifest = yaml.safe_load(file.read_text()) if as_written else manifest_for_run(file)
    (pod,) = manifest["spec"]["worker"]["spec"]["containers"]
    # A user's copy of the manifest may lack the argument.
    arguments = [word for word in pod["args"] if as_written or "memory-limit" not in word]
    variables = {variable["name"]: variable["value"] for variable in pod.get("env", [])}
    (tmp_path / "sitecustomize.py").write_text(LARGE_NODE)
    variables["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"
    start_worker(dask, *arguments, **variables)
    (pid,) = cluster.map(worker_calls.hold, [(600,)])
    assert psutil.Process(pid).memory_info().rss > 600 << 20


def test_slurm_jobs_take_a_long_call_each_and_read_more_images_than_fit_in_memory(
    tmp_path, monkeypatch, meeting
):
    for name, script in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    options = {"cores": 4, "memory": "500MB", "shared_temp_directory": str(tmp_path)}
    options["scheduler_options"] = {"host": "127.0.0.1"}
    options["worker_extra_args"] = ["--host", "127.0.0.1"]
    with Cluster(Compute(kind="slurm", wait=90, options=options)) as cluster:
        assert len(set(cluster.map(worker_calls.meet, [(meeting, 2)] * 2))) == 2
        (found,) = cluster.map(worker_calls.read_training_images, [(500,)])
        assert found == [number % 256 for number in range(500)]


def test_the_driver_says_that_a_worker_cannot_use_its_gpu(dask, cluster, tmp_path, caplog):
    (tmp_path / "nvidia-smi").touch(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    start_worker(dask, "dask", "worker", "--no-nanny", PATH=path, CUDA_VISIBLE_DEVICES="99")
    cluster.map(dict, [(), ()])
    wait_for(lambda: "torch cannot use GPU 99" in caplog.text)


def test_slurm_says_what_to_do_when_the_key_cannot_be_shared(monkeypatch):
    monkeypatch.setenv("HOME", f"{os.devnull}/home")
    with (
        Cluster(Compute(kind="slurm", options={"cores": 1, "memory": "1GB"})) as cluster,
        pytest.raises(LesionError, match="set shared_temp_directory"),
    ):
        cluster.threads()


def test_a_disk_array_reads_as_an_array_does():
    masks = np.random.default_rng(0).random((5, 3, 4)) > 0.5
    stored, rows = DiskArray(masks, (3, 4), bool), np.array([4, 0, 4])
    np.testing.assert_array_equal(stored[rows], masks[rows], strict=True)
    np.testing.assert_array_equal(list(stored), masks, strict=True)
