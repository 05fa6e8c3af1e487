"""Serving the scheduled flow: one process that a lab can leave running."""

import asyncio
import logging
import os
import re
import signal
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from lesion_core.catalog.listing import existing
from lesion_core.errors import LesionError
from lesion_core.job import Job, Request
from lesion_core.machine import cache_folder
from lesion_core.store.folder import Location, absolute
from lesion_core.store.keys import key_of
from lesion_core.store.workspace import Workspace
from lesion_tasks.compute import Compute
from lesion_tasks.server import connected, server

log = logging.getLogger(__name__)
_USUAL_PORT, _SHORTEST = 4200, timedelta(seconds=5)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@dataclass(frozen=True)
class Schedule:
    cron: str | None = None
    every: str | None = None
    timezone: str | None = None

    def for_prefect(self) -> Any:
        from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
        from pydantic import ValidationError
        from tzlocal import get_localzone_name

        if bool(self.cron) == bool(self.every):
            raise LesionError("Give either --cron EXPR or --every TIME.")
        if self.every:
            parts = re.fullmatch(
                r"(\d{1,6}) ?(s|m|h|d)(ec|in|our|ay)?(ond|ute)?s?", self.every.lower()
            )
            if not parts or (every := timedelta(**{_UNITS[parts[2]]: int(parts[1])})) < _SHORTEST:
                raise LesionError(
                    f"--every {self.every}: write it like 30s, 15m, 2h or 1d (5s or more)."
                )
            return IntervalSchedule(interval=every)
        try:
            return CronSchedule(cron=str(self.cron), timezone=self.timezone or get_localzone_name())
        except ValidationError as error:
            raise LesionError(f"--cron {self.cron}: {error.errors()[0]['msg']}") from None


def serve(
    location: Location,
    request: Request,
    schedule: Schedule,
    port: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: str | None = None,
) -> None:
    """Run once now, then on the schedule, until interrupted."""
    timing = schedule.for_prefect()
    Compute.of(workers, scheduler, cluster)
    workspace = Workspace(location, create=bool(existing(request.images)))
    with workspace.exclusive("serve", wait=False) as alone:
        if not alone:
            raise LesionError(f"{workspace.url} is being served already.")
        with workspace.exclusive():
            Job(workspace, request).begin()
        parameters = {"workspace": workspace.url, "workers": workers, "scheduler": scheduler}
        parameters["cluster"] = cluster and absolute(cluster)
        # Prefect's database needs a local disk, which a workspace may not be on.
        home = cache_folder("servers", key_of(workspace.url))
        with server(home, _free_port() if port is None else port) as running, connected(running):
            os.environ.update(running.environment)
            log.info("Prefect's UI: %s", running.shown.removesuffix("/api"))
            if running.auth:
                log.info("Its password is in %s.", home / "password")
            name = f"{workspace.url.rpartition('/')[2]}-{key_of(workspace.url)[:6]}"
            asyncio.run(_run(re.sub(r"[^\w.-]", "-", name), parameters, timing))
    log.info("Stopped.")


def _free_port() -> int:
    with socket.socket() as probe:
        return _USUAL_PORT if probe.connect_ex(("127.0.0.1", _USUAL_PORT)) else 0


async def _run(name: str, parameters: dict[str, Any], timing: Any) -> None:
    from prefect import get_client
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.runner import Runner
    from prefect.types.entrypoint import EntrypointType

    from lesion_flows.scheduled import keep_up_to_date

    # One run at a time; one that comes due meanwhile is cancelled, not queued.
    single = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    runner = Runner(name, query_seconds=3, prefetch_seconds=0, limit=4, pause_on_shutdown=True)
    deployment = await keep_up_to_date.ato_deployment(
        name,
        parameters=parameters,
        schedules=[timing],
        paused=False,
        concurrency_limit=single,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    identity = await runner.aadd_deployment(deployment)
    async with get_client() as client:
        await _clear_leftovers(client, identity)
        await client.create_flow_run_from_deployment(identity)
    log.info("Serving %s. Stop with Ctrl-C.", parameters["workspace"])
    serving = asyncio.ensure_future(runner.start())
    await asyncio.sleep(0)
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, serving.cancel)
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


async def _clear_leftovers(client: Any, deployment: Any) -> None:
    """A run that died with the last `serve` would hold the only slot."""
    from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
    from prefect.states import Crashed

    unfinished = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
    runs = await client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment]}}),
        flow_run_filter=FlowRunFilter.model_validate(unfinished),
    )
    for run in runs:
        state: Any = Crashed(message="`lesion serve` ended during this run.")
        await client.set_flow_run_state(run.id, state, force=True)
    limit = (await client.read_deployment(deployment)).global_concurrency_limit
    if limit and limit.active_slots:
        await client.release_concurrency_slots([limit.name], limit.active_slots, 1.0)
