import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from distributed import Security
from helpers import (
    ROOT,
    assert_same_features,
    extract_here,
    free_port,
    lesion,
    listens,
    parts,
    start,
    wait_for,
    write_images,
)

from lesion_core.errors import LesionError
from lesion_tasks.cluster import Cluster
from lesion_tasks.compute import Compute

COUNT = 240
WITHOUT_LESIONFLOW = "import sys; sys.modules['lesion_tasks'] = sys.modules['lesion_core'] = None"


class Dask:
    """A scheduler that lacks Lesionflow, and workers, each a process."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def scheduler(self, *options, protocol="tcp"):
        port = free_port()
        self.address, self.options = f"{protocol}://127.0.0.1:{port}", options
        process = self._start("scheduler", f"--port={port}", site=WITHOUT_LESIONFLOW)
        wait_for(lambda: listens(port))
        return process

    def worker(self, threads=1, **options):
        return self._start("worker", self.address, f"--nthreads={threads}", "--no-nanny", **options)

    def _start(self, *arguments, site="", files=(), **env):
        (home := self.folder / f"process{len(self.processes)}").mkdir()
        for name, text in {"sitecustomize.py": site, **dict(files)}.items():
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).write_text(text)
        quiet = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
        command = [sys.executable, "-m", "dask", *arguments, *quiet, *self.options]
        path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path} | env
        self.processes.append(subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL))
        return self.processes[-1]


@pytest.fixture
def dask(tmp_path):
    yield (own := Dask(tmp_path))
    for process in own.processes:
        process.kill()
        process.wait()


def ask(address, *locations, wait=120):
    with Cluster(Compute(kind="scheduler", address=address, wait=wait), locations) as cluster:
        return cluster.map(dict, [()])


def test_over_tls_offline_workers_die_and_join_and_change_no_result(
    dask, tmp_path, recipe, prefect_server
):
    made = Security.temporary()
    (tmp_path / "cert.pem").write_text(made.tls_ca_file)
    (tmp_path / "key.pem").write_text(made.tls_client_key)
    files = {"ca-file": "cert.pem", "cert": "cert.pem", "key": "key.pem"}
    dask.scheduler(*(f"--tls-{k}={tmp_path / name}" for k, name in files.items()), protocol="tls")
    (file := tmp_path / "tls.toml").write_text(
        f'kind = "scheduler"\naddress = "{dask.address}"\nwait = 240\n'
        'tls = { ca = "cert.pem", cert = "cert.pem", key = "key.pem" }'
    )
    offline = {"LESION_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    first = dask.worker(**offline)
    images, workspace = write_images(tmp_path / "images", range(COUNT)), tmp_path / "w"
    command = ["extract", images, "--recipe", recipe, "-w", workspace, "--cluster", file]
    driver = start(*command, mark=tmp_path, env=os.environ | prefect_server.environment)
    wait_for(lambda: parts(workspace) or driver.poll() is not None, 240)
    first.kill()
    assert driver.poll() is None, driver.communicate()
    dask.worker(threads=2, **offline)
    output, errors = driver.communicate(timeout=300)
    assert f"{COUNT} computed" in output and "Traceback" not in errors, errors
    assert list((tmp_path / "empty/weights").iterdir())
    extract_here(tmp_path / "fresh", images, recipe=recipe, largest=64)
    assert_same_features(workspace, tmp_path / "fresh")
    with pytest.raises(LesionError, match="certificates"):
        ask(dask.address)


def test_a_worker_has_all_its_threads_and_must_see_the_data(dask, tmp_path):
    dask.scheduler()
    with pytest.raises(LesionError, match="no workers for 1 seconds"):
        ask(dask.address, wait=1)
    dask.worker(threads=3)
    assert ask(dask.address, str(tmp_path)) == [{"threads": 3}]
    with pytest.raises(LesionError, match=r"cannot see .*unmounted \(it is not there\)"):
        ask(dask.address, str(tmp_path / "unmounted"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"site": WITHOUT_LESIONFLOW}, "cannot load Lesionflow"),
        ({"files": {"timm-0.1.dist-info/METADATA": "Name: timm\nVersion: 0.1"}}, "has timm 0.1,"),
    ],
)
def test_a_worker_with_other_code_is_named_and_left_running(dask, fault, message):
    dask.scheduler()
    worker = dask.worker(**fault)
    with pytest.raises(LesionError, match=message):
        ask(dask.address)
    assert worker.poll() is None


def test_a_scheduler_that_dies_or_is_not_there_gives_one_message(
    dask, tmp_path, recipe, prefect_server
):
    scheduler = dask.scheduler()
    images = write_images(tmp_path / "images", range(2))
    command = ["extract", images, "--recipe", recipe, "--scheduler", dask.address, "-w"]
    environment = os.environ | prefect_server.environment
    driver = start(*command, tmp_path / "w", mark=tmp_path, env=environment)
    assert any("Waiting up to" in line for line in driver.stderr)
    scheduler.kill()
    with ThreadPoolExecutor() as pool:  # both spend their time waiting
        later = pool.submit(lesion, *command, tmp_path / "other", ok=False, env=environment)
        assert driver.stderr.read() == (
            "Error: The Dask scheduler is gone. Run the command again: all finished work is kept.\n"
        )
        assert driver.wait() == 1
        (line,) = later.result().stderr.splitlines()
    assert f"Cannot reach a Dask scheduler at {dask.address}" in line


def test_the_example_cluster_files_load(tmp_path):
    shutil.copytree(ROOT / "deployments", tmp_path, dirs_exist_ok=True)
    with pytest.raises(LesionError, match=r"ca\.pem, which does not exist"):
        Compute.of(file=tmp_path / "tls.toml")
    assert Compute.of(4, file=tmp_path / "slurm.toml").most == 4
    assert Path(Compute.of(file=tmp_path / "kubernetes.toml").manifest).is_relative_to(tmp_path)
