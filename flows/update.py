"""Bringing a workspace up to date, with a server and a cluster only if there is work."""

import importlib
import logging
import uuid
from contextlib import nullcontext
from typing import Any

from lesion_core.catalog.listing import existing
from lesion_core.encoders.loading import require_precision, require_processor
from lesion_core.machine.gpus import visible_gpus
from lesion_core.machine.limits import cores
from lesion_core.pipeline.duration import estimate_duration, in_words
from lesion_core.pipeline.outcome import Outcome, RunResult, Tally, finish
from lesion_core.pipeline.plan import Plan, begin, make_plan
from lesion_core.pipeline.request import Request
from lesion_core.report.words import classes_in_words
from lesion_core.store.folder import Folder
from lesion_core.store.layout import MARKER
from lesion_core.store.locations import Location
from lesion_core.store.workspace import Workspace
from lesion_flows.subflows import as_flow, in_flow_run
from lesion_tasks.cluster import Cluster
from lesion_tasks.compute import Compute
from lesion_tasks.server import connected, server

log = logging.getLogger(__name__)


def update(location: Location, request: Request, compute: Compute) -> RunResult:
    refuse_unusable_precision(request, compute)
    workspace = Workspace(location, create=bool(existing(request.images)))
    with workspace.exclusive():
        plan, nested = begin(workspace, request), in_flow_run()
        if not plan.has_work and not nested:
            return without_work(plan)
        if plan.has_work and plan.trains:  # before hours are spent on the wrong classes
            log.info("%s", "\n".join(classes_in_words(plan.classes)))
        with nullcontext() if nested else server() as ours, cluster_for(plan, compute) as cluster:
            if cluster.local and plan.has_work:
                cluster.start()
            from lesion_flows.pipeline import Pipeline

            run = Pipeline(plan, cluster).run if plan.has_work else lambda: without_work(plan)
            with connected(ours) if ours else nullcontext():
                return as_flow(request.goal, workspace.url, run, plan.snapshot.recipe.name)


def refuse_unusable_precision(request: Request, compute: Compute) -> None:
    """Before the workspace remembers it."""
    if compute.kind == "local" and (precision := request.changes.settings.get("precision")):
        require_precision(precision)
        require_processor(precision)


def without_work(plan: Plan) -> RunResult:
    """Finish a run that needs no cluster."""
    outcome = plan.last or Outcome()
    if not outcome and plan.trains:
        from lesion_core.pipeline.conclusion import conclude

        outcome = conclude(plan.study, unattended=False)
    return finish(plan.snapshot, plan.request.goal, outcome, Tally())


def cluster_for(plan: Plan, compute: Compute) -> Cluster:
    goal, snapshot, images = plan.request.goal, plan.snapshot, len(plan.extraction.items)
    if images and compute.kind == "local":
        require_processor(snapshot.recipe.precision)
    if plan.trains:
        # Dask limits its workers' threads in our own environment, which BLAS reads as it loads.
        importlib.import_module("scipy.linalg")
    reads = (
        []
        if goal in ("train", "crossval") and not plan.request.images
        else snapshot.collection.setup.sources[:20]
    )
    locations = [snapshot.workspace.url_of(MARKER), *(place.url for place in reads)]
    # A handful of images does not repay starting a worker on every core.
    return Cluster(compute, locations, -(-images // 16) if goal == "extract" else None)


def dry_run(location: Location, request: Request) -> dict[str, Any]:
    """What `update` would compute, and why. Nothing is written."""
    is_new = bool(request.images) and not Folder(location).names()
    workspace = Workspace(f"memory://{uuid.uuid4()}" if is_new else location, create=is_new)
    plan = make_plan(workspace, request)
    snapshot, work = plan.snapshot, plan.extraction
    names = {key: name for name, key in snapshot.specs.columns().items()}
    seconds = estimate_duration(plan).seconds(cores(), len(visible_gpus()))
    return {
        "dry_run": True,
        "images": len(snapshot.files) + len(snapshot.failed),
        "computed": 0,
        "to_compute": len(work.items),
        "reused": len(snapshot.files) - len(work.items),
        "reasons": dict(work.reasons()),
        "results": {names.get(key, key.split("-")[0]): n for key, n in work.needs().items()},
        **(plan.classes if plan.trains else {}),
        "then": plan.pending() if plan.trains else [],
        "estimate": f"{in_words(seconds)} on this machine",
        "failed": [failure._asdict() for failure in snapshot.failed],
        "skipped": dict(snapshot.collection.listing.skipped),
    }
