"""Bringing a workspace up to date, with a server and a cluster only if there is work."""

import logging
import uuid
from typing import Any

from lesion_core.catalog.listing import existing
from lesion_core.encoders.loading import require_processor
from lesion_core.job import Job, Request
from lesion_core.machine.gpus import visible_gpus
from lesion_core.machine.limits import cores
from lesion_core.pipeline.duration import estimate, in_words
from lesion_core.report.words import classes_in_words
from lesion_core.store.folder import Folder
from lesion_core.store.layout import MARKER
from lesion_core.store.locations import Location
from lesion_core.store.workspace import Workspace
from lesion_tasks.cluster import Cluster
from lesion_tasks.compute import Compute
from lesion_tasks.server import connected, server

log = logging.getLogger(__name__)


def update(location: Location, request: Request, compute: Compute) -> dict[str, Any]:
    workspace = Workspace(location, create=bool(existing(request.images)))
    with workspace.exclusive():
        job = Job(workspace, request)
        job.begin()
        if job.is_done():
            return job.finish()
        if compute.kind == "local" and job.first_pass().items:
            require_processor(job.recipe.precision)
        if job.trains:  # before hours are spent on the wrong ones
            for line in classes_in_words(job.classes()):
                log.info("%s", line)
        with server() as prefect_server, cluster_for(job, compute) as cluster:
            if cluster.local:
                cluster.start()
            from lesion_flows.pipeline import run_flow

            with connected(prefect_server):
                return run_flow(job, cluster)


def cluster_for(job: Job, compute: Compute) -> Cluster:
    reads = [] if job.request.goal == "train" else job.collection.setup.sources[:20]
    locations = [job.workspace.url_of(MARKER), *(place.url for place in reads)]
    # A handful of images does not repay starting a worker on every core.
    most = -(-len(job.first_pass().items) // 16) if job.request.goal == "extract" else None
    return Cluster(compute, locations, most)


def dry_run(location: Location, request: Request) -> dict[str, Any]:
    """What `update` would compute, and why. Nothing is written."""
    is_new = bool(request.images) and not Folder(location).names()
    job = Job(Workspace(f"memory://{uuid.uuid4()}" if is_new else location, create=is_new), request)
    job.check()
    work = job.first_pass()
    names = {key: name for name, key in job.specs.columns().items()}
    then = []
    if job.trains:
        then = (
            ["train, if labelled images are among these"] if work.items else job.study().pending()
        )
    seconds = estimate(job).seconds(cores(), len(visible_gpus()))
    return {
        "dry_run": True,
        "images": len(job.files) + len(job.failed),
        "computed": 0,
        "to_compute": len(work.items),
        "reused": len(job.files) - len(work.items),
        "reasons": dict(work.reasons()),
        "results": {names.get(key, key.split("-")[0]): n for key, n in work.needs().items()},
        **(job.classes() if job.trains else {}),
        "then": then,
        "estimate": f"{in_words(seconds)} on this machine",
        "failed": [failure._asdict() for failure in job.failed],
        "skipped": dict(job.listing.skipped),
    }
