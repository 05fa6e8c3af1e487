import csv
import os
import re
import signal
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
import pytest
from helpers import lesion, marked, parts, start, wait_for, workers, write_images

from lesion_core.errors import LesionError
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.store.workspace import Workspace
from lesion_flows.serving import Schedule
from lesion_tasks.server import server


class Served:
    def __init__(self, folder, *arguments, **options):
        self.log, self.read = folder / "serve.log", 0
        with self.log.open("w") as log:
            command = ["serve", *arguments, "--port", 0]
            self.process = start(*command, mark=folder, stdout=log, stderr=log, **options)

    def says(self, pattern):
        """Wait for a line later than the last one that was waited for."""

        def found():
            assert self.process.poll() is None, self.log.read_text()
            return re.compile(pattern).search(self.log.read_text(), self.read)

        match = wait_for(found, 240)
        self.read = match.end()
        return match

    def stop(self, number):
        os.killpg(self.process.pid, number)
        assert self.process.wait(120) == 0
        wait_for(lambda: not marked(self.log.parent), 5)
        text = self.log.read_text()
        assert text.endswith("Stopped.\n") and "Traceback" not in text
        return text


@pytest.fixture
def serve(tmp_path):
    yield lambda *arguments, **options: Served(tmp_path, *arguments, **options)
    for process in marked(tmp_path):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def shared_server(tmp_path):
    with server(tmp_path) as running:
        yield running


def client(api, auth):
    return httpx.Client(base_url=api, auth=tuple(auth.split(":")), timeout=120)


def past_runs(api, workspace):
    query = {"flow_runs": {"deployment_id": {"is_null_": False}}, "sort": "EXPECTED_START_TIME_ASC"}
    runs = api.post("/flow_runs/filter", json=query).json()
    own = [run for run in runs if run["parameters"]["workspace"] == str(workspace)]
    return [run for run in own if run["state_type"] != "SCHEDULED"]


def test_a_schedule_predicts_for_dropped_in_images_and_reports_a_failure(
    serve, trained, tmp_path, dask_cluster
):
    (tmp_path / "flows").mkdir()
    for name in ("flows/__init__.py", "tasks.py"):
        (tmp_path / name).write_text("raise SystemExit('the user has their own')")
    (tmp_path / "prefect.toml").write_text(
        f'server.database.connection_url = "sqlite+aiosqlite:///{tmp_path}/theirs.db"\n'
        'results.default_storage_block = "s3-bucket/theirs"'
    )
    arguments = ["-w", trained.workspace, "--every", "5s", "--scheduler", dask_cluster]
    served = serve(*arguments, cwd=tmp_path)
    address = served.says(r"UI: (\S+)\n")[1] + "/api"
    api = client(address, Path(served.says(r"password is in (.+)\.\n")[1]).read_text())
    assert httpx.post(f"{address}/flow_runs/filter", timeout=120).status_code == 401
    assert api.get("/admin/settings").json()["server"]["analytics_enabled"] is False
    assert "served already" in lesion("serve", *arguments, ok=False).stderr
    served.says("Completed: 126 images: 0 computed.* 6 without labels")

    with Workspace(trained.workspace).exclusive():  # as a run from the command line does
        write_images(trained.images, [70, 71])
        served.says("Skipped: Another run is using the workspace")
    served.says("Completed: 128 images: 2 computed.* 8 without labels")
    with (trained.workspace / "predictions/unlabelled.csv").open() as file:
        assert {"img070_0", "img071_0"} < {row["image"] for row in csv.DictReader(file)}

    trained.labels.write_text(trained.labels.read_text() + "\nimg000_0,other,lesion0")
    cause = served.says(r"Failed: (.*img000_0.*)\n")[1]
    runs = past_runs(api, trained.workspace)
    assert cause in [run["state"]["message"] for run in runs if run["state_type"] == "FAILED"]
    # Prefect also gives a start time to a run that is skipped while another is going.
    spans = [(run["start_time"], run["end_time"]) for run in runs if run["run_count"]]
    assert len(spans) >= 4
    assert all(first[1] < second[0] for first, second in pairwise(spans))
    served.stop(signal.SIGTERM)
    assert not (tmp_path / "theirs.db").exists()


def test_a_shared_server_a_kill_a_backlog_and_a_stop_in_mid_run(
    serve, tmp_path, recipe, shared_server
):
    images, workspace = write_images(tmp_path / "images", range(500)), tmp_path / "w"
    arguments = ["-w", workspace, "--every", "1d", "--workers", 1]
    api = client(shared_server.api, shared_server.auth)
    url = shared_server.api.replace("//", f"//{shared_server.auth}@")
    environment = os.environ | shared_server.environment | {"PREFECT_API_URL": url}
    api.get("/health")
    served = serve(images, "--recipe", recipe, *arguments, env=environment)
    served.says("Serving")
    wait_for(lambda: parts(workspace), 240)
    served.process.kill()
    served.process.wait()
    wait_for(lambda: not marked(tmp_path))

    deployment = past_runs(api, workspace)[0]["deployment_id"]
    for _ in range(3):  # what comes due while nothing serves
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T00:00Z"}}
        api.post(f"/deployments/{deployment}/create_flow_run", json={"state": state})
    before = len(parts(workspace))
    served = serve(*arguments, env=environment)
    wait_for(lambda: workers(tmp_path) and len(parts(workspace)) > before, 240)
    text = served.stop(signal.SIGINT)
    assert "Cancelled: `lesion serve` was stopped" in text
    assert shared_server.auth.partition(":")[2] not in text and "password" not in text
    states = sorted(run["state_name"] for run in past_runs(api, workspace))
    assert states == ["Cancelled", "Crashed", "Skipped", "Skipped", "Skipped"]
    assert api.get(f"/deployments/{deployment}").json()["paused"] and verify(workspace)["ok"]


@pytest.mark.parametrize(
    "given",
    [{}, {"every": "1s"}, {"every": "often"}, {"cron": "* *"}, {"cron": "*", "every": "1h"}],
)
def test_a_bad_schedule_is_refused(given):
    with pytest.raises(LesionError, match=r"--cron|--every"):
        Schedule(**given).for_prefect()
