"""`import lesionflow`, as a notebook or a user's own flow would use it."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import dask
import pandas as pd
import pytest
from distributed import Client
from helpers import KINDS, as_json, request_for, snapshot, write_images

import lesionflow
from lesion_core.pipeline.plan import begin
from lesion_core.pipeline.upkeep.forget import forget
from lesion_core.pipeline.upkeep.status import status
from lesion_core.store.workspace import Workspace
from lesion_tasks.cluster import Cluster
from lesion_tasks.compute import Compute

OWN_FLOW = """
import sys
import lesionflow
from prefect import flow, get_client, task

@task
def predict(images, workspace):
    return lesionflow.predict(images, workspace=workspace).ids

@flow
def mine(images, workspace, scheduler):
    for _ in range(2):
        result = lesionflow.run(images, workspace=workspace, scheduler=scheduler)
        print(result["computed"])
    print(len(predict(images, workspace)))
    with get_client(sync_client=True) as client:
        runs = [run for run in client.read_flow_runs() if run.parent_task_run_id]
        done = [run.flow_id for run in runs if run.state.is_completed()]
        print(*sorted(client.read_flow(flow_id).name for flow_id in done))

mine(*sys.argv[1:])
"""


def test_importing_it_turns_usage_reports_off_and_loads_no_large_library():
    code = "import os, sys, lesionflow; print(os.environ['DO_NOT_TRACK'], *sys.modules)"
    environment = os.environ | {"DO_NOT_TRACK": "0"}
    off, *loaded = subprocess.check_output(
        [sys.executable, "-c", code], text=True, env=environment
    ).split()
    assert off == "1" and not {"numpy", "pydantic", "prefect", "typer"} & set(loaded)


@pytest.mark.parametrize("name", [name for name in lesionflow.__all__ if name.islower()])
def test_each_function_documents_its_parameters_result_and_an_example(name):
    function = getattr(lesionflow, name)
    parameters, _, rest = function.__doc__.partition("Parameters")[2].partition("Returns")
    assert all(parameter in parameters for parameter in inspect.signature(function).parameters)
    assert "Examples" in rest and f"lesionflow.{name}(" in rest


def test_the_functions_give_what_the_commands_give(trained, tmp_path):
    model, new = lesionflow.Model(trained.workspace), write_images(tmp_path / "new", range(70, 79))
    assert model.classes == model.referred_classes == sorted(KINDS[:3])
    printed = as_json("predict", new, "-w", trained.workspace, "-o", tmp_path / "command.csv")
    predictions = lesionflow.predict(new, model, output=tmp_path / "python.csv")
    assert predictions.summary() | {"output": printed["output"]} == printed
    pd.testing.assert_frame_equal(predictions.pandas(), pd.read_csv(tmp_path / "command.csv"))
    assert (tmp_path / "python.csv").read_bytes() == (tmp_path / "command.csv").read_bytes()
    labels = pd.Series([KINDS[n % 3] for n in range(70, 79)], predictions.ids, name="label")
    labels.rename_axis("image").to_csv(tmp_path / "new.csv")
    assert lesionflow.evaluate(
        new, labels.rename_axis("image"), workspace=trained.workspace
    ) == as_json("evaluate", new, "--labels", tmp_path / "new.csv", "-w", trained.workspace)
    assert (
        lesionflow.segment(new, tmp_path / "masks", settings={"segmentation.steps": 0})["images"]
        == 9
    )
    assert lesionflow.load_features(trained.workspace).numpy().shape[0] == 126
    with pytest.raises(lesionflow.LesionError, match="either a workspace"):
        lesionflow.predict(new, model, workspace=trained.workspace)


def test_a_dataframe_labels_like_its_file_is_remembered_and_can_be_corrected(trained, run):
    workspace, frame = trained.workspace, pd.read_csv(trained.labels)
    from_file = run(workspace=workspace)
    forget(workspace, [trained.labels])
    before = snapshot(workspace)
    assert run(workspace=workspace, labels=frame, dry_run=True)["classes"] == from_file["classes"]
    assert snapshot(workspace) == before
    for options in ({"labels": frame.set_index("image")}, {}):
        assert run(workspace=workspace, **options)["model"] == from_file["model"]
    corrections = pd.DataFrame({"file": ["img000_0.jpg", "img060_0.jpg"], "dx": "=other"})
    result = run(workspace=workspace, labels=corrections)
    assert (result["classes"]["=other"], result["classes"][KINDS[0]]) == (2, 39)
    rows = lesionflow.load_features(workspace).rows.set_index("image")
    assert rows["group"]["img000_0"] == rows["group"]["img000_1"]  # its lesion id is kept
    forget(workspace, ["img000_0"])
    assert not any(b"img000_0" in data for data in snapshot(workspace / "state/setup").values())
    assert lesionflow.load_features(workspace).rows["label"].count() == 120
    assert forget(workspace, status(workspace)["tables"])["dropped"] == ["DataFrame"]
    assert lesionflow.load_features(workspace).rows["label"].count() == 0
    with pytest.raises(lesionflow.LesionError, match="DataFrame has no header"):
        run(workspace=workspace, labels=pd.DataFrame({"a": [1], "b": [2]}))


def test_dataframes_of_one_call_behave_as_files_and_empty_metadata_erases_nothing(trained):
    def catalog(**options):
        plan = begin(Workspace(trained.workspace), request_for(goal="train", **options))
        return plan.snapshot.catalog().images.set_index("image")

    forget(trained.workspace, [trained.labels])
    frame = pd.read_csv(trained.labels)
    with pytest.raises(lesionflow.LesionError, match="Remove one of them"):
        catalog(labels=frame, metadata=frame[["image"]].assign(category="a"))
    with pytest.raises(lesionflow.LesionError, match="of labels has none"):
        catalog(labels=frame.rename(columns={"label": "truth"}))
    before = catalog(labels=pd.concat([frame, frame[["image"]]], axis=1))
    after = catalog(metadata=frame.assign(label=None, lesion_id=None, age=50))
    assert after[["label", "links"]].equals(before[["label", "links"]]) and after["age"].max() == 50
    assert catalog(labels=pd.Series({"img000_0": None, "img060_0": "new"}))["label"][
        ["img000_0", "img060_0"]
    ].tolist() == ["", "new"]


def test_overlapping_local_clusters_leave_the_users_dask_settings_alone():
    def settings():
        failures = dask.config.get("distributed.scheduler.allowed-failures")
        return failures, os.environ.get("OMP_NUM_THREADS")

    before = settings()
    first, second = Cluster(Compute(workers=1)), Cluster(Compute(workers=1))
    with second, first:
        assert first.threads() == second.threads() == [1]
    assert settings() == before


def test_a_users_own_client_does_the_work_and_stays_open(trained, run, dask_cluster):
    write_images(trained.images, [70])
    with Client(dask_cluster, set_as_default=False) as client:
        assert run(workspace=trained.workspace, goal="extract", scheduler=client)["computed"] == 1
        assert client.submit(abs, -1).result() == 1


def test_inside_a_users_flow_without_a_server_they_are_subflows(trained, dask_cluster, tmp_path):
    (script := tmp_path / "mine.py").write_text(OWN_FLOW)
    new = write_images(tmp_path / "new", [70, 71])
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PREFECT_API_URL")
        patch.setenv("PREFECT_HOME", str(tmp_path))
        patch.setenv("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "200")
        command = [sys.executable, script, new, trained.workspace, dask_cluster]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    flows = ["lesionflow-predict", "lesionflow-run", "lesionflow-run"]
    assert done.stdout.split() == ["2", "0", "2", *flows], done.stderr
    assert Path(tmp_path, "prefect.db").exists()


def test_a_run_plans_its_extraction_once(trained, run, monkeypatch):
    from lesion_core.pipeline import plan

    calls, original = [], plan.ExtractionPlan
    monkeypatch.setattr(plan, "ExtractionPlan", lambda *given: calls.append(1) or original(*given))
    write_images(trained.images, [70])
    assert (run(workspace=trained.workspace)["computed"], len(calls)) == (1, 1)
