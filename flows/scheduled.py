"""The flow that deployments run."""

from typing import Any

from prefect import flow
from prefect.states import Cancelled

from lesion_core.job import Job, Request
from lesion_core.store.workspace import Workspace
from lesion_flows.pipeline import in_order
from lesion_flows.update import cluster_for
from lesion_tasks.compute import Compute
from lesion_tasks.stages import logs_to_prefect, publish_results


@flow(name="lesionflow", persist_result=False)
def keep_up_to_date(
    workspace: str,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: str | None = None,
) -> Any:
    """Extract new images, retrain if labels have changed, and predict for unlabelled images."""
    store = Workspace(workspace)
    with logs_to_prefect(), store.exclusive(wait=False) as alone:
        if not alone:  # a deployment's limit knows nothing of runs from the command line
            return Cancelled(message="Another run is using the workspace.")
        job = Job(store, Request("schedule"))
        job.begin()
        if job.is_done():
            return publish_results(job)
        with cluster_for(job, Compute.of(workers, scheduler, cluster)) as dask:
            return in_order(job, dask)
