import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import hypothesis
import pytest
from filelock import FileLock
from helpers import (
    RECIPE,
    as_json,
    free_port,
    listens,
    wait_for,
    write_images,
    write_labels,
    write_stand_in,
)

from lesion_tasks.server import server

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def common(tmp_path_factory):
    """A folder that all test processes share, with a cache of its own."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "common"
    folder.mkdir(exist_ok=True)
    os.environ |= {"LESION_CACHE": str(folder / "cache"), "PREFECT_HOME": str(folder / "prefect")}
    os.environ["PREFECT_API_URL"] = ""  # so that no profile sends the runs to a real server
    os.environ.pop("CI", None)  # CI=true hides some of the libraries' defaults
    return folder


@pytest.fixture(scope="session")
def recipe(common):
    """Two views through the stand-in network."""
    with FileLock(common / "recipe.lock"):
        if not (path := common / "tiny.toml").exists():
            path.write_text(RECIPE.format(weights=write_stand_in(common)))
    return path


@pytest.fixture(scope="session")
def stand_in(recipe):
    return recipe.with_name("test_efficientnet.safetensors")


@pytest.fixture(scope="session")
def dask_cluster(common):
    """A scheduler and a worker, as processes of their own."""
    port, dask = free_port(), [sys.executable, "-m", "dask"]
    address, quiet = (
        f"tcp://127.0.0.1:{port}",
        ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"],
    )
    commands = [
        [*dask, "scheduler", f"--port={port}", "--no-dashboard", *quiet],
        [*dask, "worker", address, "--nthreads=1", "--no-nanny", "--no-dashboard", *quiet],
    ]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    wait_for(lambda: listens(port))
    yield address
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def prefect_server(common):
    with server() as running:
        yield running


@pytest.fixture
def run(prefect_server, dask_cluster, recipe):
    """`lesion_flows.run` on a real server and cluster that stay up between tests."""
    from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

    import lesion_flows

    def connected(*images, call=lesion_flows.run, **options):
        with (
            pytest.MonkeyPatch.context() as patch,
            temporary_settings({PREFECT_API_AUTH_STRING: prefect_server.auth}),
        ):
            patch.setenv("PREFECT_API_URL", prefect_server.api)
            return call(images, **{"scheduler": dask_cluster} | options)

    return connected


@pytest.fixture(scope="session")
def _trained(common, recipe):
    folder = common / "trained"
    with FileLock(common / "trained.lock"):
        if not (common / "template").exists():
            images = write_images(folder / "images", range(63), views=2)
            labels = write_labels(folder / "labels.csv", range(60), views=2)
            arguments = [images, "--labels", labels, "--recipe", recipe, "--workers", 1]
            result = as_json("run", *arguments, "-w", folder / "workspace")
            assert (result["images"], result["computed"], result["reused"]) == (126, 126, 0)
            folder.rename(common / "template")
    return common / "template"


@pytest.fixture
def trained(_trained, tmp_path):
    """60 labelled synthetic lesions and 3 more, each photographed twice, and their workspace.
    It has been moved together with its images, which the product must not mind."""
    shutil.copytree(_trained, folder := tmp_path / "trained")
    names = {"images": "images", "labels": "labels.csv", "workspace": "workspace"}
    return SimpleNamespace(**{name: folder / path for name, path in names.items()})
