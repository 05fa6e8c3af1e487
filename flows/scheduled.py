"""The flow that deployments run."""

import os
import signal
import threading
import time
from typing import Any
from uuid import UUID

from prefect import flow, get_client, get_run_logger
from prefect.flow_engine import run_flow
from prefect.states import Cancelled, Completed, Failed

from lesion_core.errors import LesionError, describe
from lesion_core.pipeline.outcome import Outcome, RunResult, Tally
from lesion_core.pipeline.plan import begin
from lesion_core.pipeline.request import Request
from lesion_core.store.workspace import Workspace
from lesion_flows.pipeline import Pipeline
from lesion_flows.update import cluster_for
from lesion_tasks.compute import Compute
from lesion_tasks.stages import logs_to_prefect, publish_results

STOP_SECONDS = 20


@flow(name="lesionflow", persist_result=False)
def keep_up_to_date(
    workspace: str,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: str | None = None,
) -> Any:
    """Extract new images, retrain if labels have changed, and predict for unlabelled images."""
    try:
        store = Workspace(workspace)
        with logs_to_prefect(), store.exclusive(wait=False) as alone:
            if not alone:  # a deployment's limit knows nothing of runs from the command line
                return Cancelled(name="Skipped", message="Another run is using the workspace.")
            if not (plan := begin(store, Request("schedule"))).has_work:
                result = publish_results(plan.snapshot, "schedule", plan.last or Outcome(), Tally())
                return Completed(message=_in_brief(result))
            with cluster_for(plan, Compute.of(workers, scheduler, cluster)) as dask:
                return Completed(message=_in_brief(Pipeline(plan, dask).run()))
    except Exception as error:
        unforeseen = not isinstance(error, LesionError | OSError)
        get_run_logger().error("%s", describe(error), exc_info=unforeseen)
        return Failed(message=describe(error))


def _in_brief(result: RunResult) -> str:
    text = "{images:,} images: {computed:,} computed, {reused:,} reused".format(**result)
    text += f", {len(result['failed']):,} set aside." if result["failed"] else "."
    if current := result.get("current_model"):
        newest = result["model"].rpartition("/")[2]
        text += f" The current model is {current}"
        text += "." if newest == current else f", not the newest ({newest})."
    if result.get("predicted"):
        text += f" {result['predicted']:,} without labels have predictions."
    return text


def run_for_parent(identity: str) -> None:
    """Carry out a run in a process group of its own, until standard input closes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `nohup` and `&` leave it ignored
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(UUID(identity))
    run_flow(keep_up_to_date, flow_run=run, parameters=run.parameters, return_type="state")


def _stop_with_parent() -> None:
    """Gently at first, so that a cluster's jobs are given back."""
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(STOP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)
