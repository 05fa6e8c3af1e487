"""Serving the scheduled flow: one process that a lab can leave running.

Prefect keeps the schedule and the history. Its own runner is not used: that leaves a run going
when it is killed, and the run's concurrency slot then cancels the runs of its successor.
"""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import httpx

from lesion_core.catalog.listing import existing
from lesion_core.encoders.loading import require_processor
from lesion_core.errors import LesionError
from lesion_core.machine.folders import database_folder
from lesion_core.pipeline.plan import begin
from lesion_core.pipeline.request import Request
from lesion_core.store.keys import key_of
from lesion_core.store.locations import Location, absolute
from lesion_core.store.workspace import Workspace
from lesion_flows.update import refuse_unusable_precision
from lesion_tasks.compute import Compute
from lesion_tasks.server import Server, connected, for_own_server, server

log = logging.getLogger(__name__)
_USUAL_PORT, _SHORTEST, _POLL_SECONDS = 4200, timedelta(seconds=5), 2
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_CHILD = "import sys, lesion_flows.serving as serving; serving._run_in_child(*sys.argv[1:])"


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
    workspace: Location,
    schedule: Schedule,
    port: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: str | None = None,
    **options: Any,
) -> None:
    """Run once now, then on the schedule, until interrupted. `options` are those of `run`."""
    with suppress(KeyboardInterrupt), _stopped_by_signals():
        timing, request = schedule.for_prefect(), Request.of("schedule", **options)
        compute = Compute.of(workers, scheduler, cluster)
        refuse_unusable_precision(request, compute)
        store = Workspace(workspace, create=bool(existing(request.images)))
        with store.exclusive("serve", wait=False) as alone:
            if not alone:
                raise LesionError(f"{store.url} is being served already.")
            with store.exclusive():
                precision = begin(store, request).snapshot.recipe.precision
            if compute.kind == "local":
                require_processor(precision)
            parameters = {"workspace": store.url, "workers": workers, "scheduler": scheduler}
            parameters["cluster"] = cluster and absolute(cluster)
            home = database_folder("servers", key_of(store.url))
            with server(home, _free_port() if port is None else port) as running:
                _serve(running, _deployment(store.url, parameters, timing))
    log.info("Stopped.")


@contextmanager
def _stopped_by_signals() -> Iterator[None]:
    """Interrupt on the first signal only, so that a second cannot cut the clean-up short."""
    numbers = signal.SIGINT, signal.SIGTERM

    def stop(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _free_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", _USUAL_PORT)):
        return _USUAL_PORT
    return 0


def _deployment(url: str, parameters: dict[str, Any], timing: Any) -> Any:
    from prefect.types.entrypoint import EntrypointType

    from lesion_flows.scheduled import keep_up_to_date

    return keep_up_to_date.to_deployment(
        re.sub(r"[^\w-]", "-", f"{url.rpartition('/')[2]}-{key_of(url)[:6]}"),
        parameters=parameters,
        schedules=[timing],
        paused=False,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _serve(running: Server, deployment: Any) -> None:
    from prefect import get_client
    from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    # The polling loop does its own retries, and the client's would delay a shutdown.
    impatient = temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1})
    with connected(running), impatient, get_client(sync_client=True) as client:
        runs = _Runs(client, deployment.apply(), running)
        try:
            runs.begin()
            log.info("Prefect's UI: %s", running.shown.removesuffix("/api"))
            if running.log:
                log.info("Its password is in %s.", running.log.with_name("password"))
            log.info("Serving %s. Stop with Ctrl-C.", deployment.parameters["workspace"])
            runs.for_ever()
        finally:
            with suppress(httpx.HTTPError):
                runs.close("`lesion serve` was stopped. All finished work is kept.")
                client.pause_deployment(runs.deployment)


def _run_in_child(run_id: str, whose_server: str) -> None:
    from lesion_flows.scheduled import run_for_parent

    with for_own_server() if whose_server == "own" else nullcontext():
        run_for_parent(run_id)


class _Runs:
    """Execute a deployment's runs one at a time, each in a new process so that memory is freed."""

    def __init__(self, client: Any, deployment: UUID, running: Server) -> None:
        self.client, self.deployment, self.server = client, deployment, running
        self.current: tuple[UUID, subprocess.Popen[bytes], Any] | None = None

    def begin(self) -> None:
        """Mark runs that an earlier server left unfinished as crashed, and request a run now."""
        from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter

        unfinished = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
        for run in self.client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [self.deployment]}}),
            flow_run_filter=FlowRunFilter.model_validate(unfinished),
        ):
            self._set(run.id, "CRASHED", "`lesion serve` ended during this run.")
        self.client.create_flow_run_from_deployment(self.deployment)

    def for_ever(self) -> None:
        from prefect.exceptions import ObjectNotFound

        answered = True
        while True:
            try:
                with suppress(ObjectNotFound):  # a run was deleted in the UI
                    self._poll()
                answered = True
            except httpx.HTTPError as error:
                if self.server.log and isinstance(error, httpx.ConnectError):
                    raise LesionError(
                        f"Prefect's server died, so no run can start. See {self.server.log}, "
                        "then start `lesion serve` again."
                    ) from error
                if answered:
                    kind = type(error).__name__  # its text may hold the address's credentials
                    log.warning("Cannot use %s (%s): trying again.", self.server.shown, kind)
                answered = False
            time.sleep(_POLL_SECONDS)

    def close(self, reason: str | None = None) -> None:
        """End the current run and log its state. A `reason` marks it cancelled if unfinished."""
        from prefect.exceptions import ObjectNotFound

        from lesion_flows.scheduled import STOP_SECONDS

        if self.current is None:
            return
        run_id, process, output = self.current
        assert process.stdin
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):  # with any workers that it has left behind
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        with suppress(ObjectNotFound):
            state = self.client.read_flow_run(run_id).state
            if reason and not (state.is_completed() or state.is_failed()):
                state = self._set(run_id, "CANCELLED", reason)
            elif not state.is_final():
                output.seek(0)
                cause = output.read().strip().rpartition("\n")[2]
                state = self._set(run_id, "CRASHED", f"Exit status {status}. {cause}".strip())
            log.info("%s %s: %s", time.strftime("%F %T"), state.name, state.message)
        self.current = None
        output.close()

    def _poll(self) -> None:
        """Start the latest run that is due, unless one is in progress. Skip the other due runs."""
        due = self.client.get_scheduled_flow_runs_for_deployments(
            [self.deployment], scheduled_before=datetime.now(UTC)
        )
        due.sort(key=lambda run: run.expected_start_time)
        if self.current and self.current[1].poll() is not None:
            self.close()
        elif self.current and self.client.read_flow_run(self.current[0]).state.is_cancelling():
            self.close("It was cancelled in Prefect. All finished work is kept.")
        if due and not self.current:
            self._start(due.pop().id)
        for run in due:
            self._set(run.id, "CANCELLED", "Another run took its place.", name="Skipped")

    def _start(self, run_id: UUID) -> None:
        from prefect.states import Pending

        if self.client.set_flow_run_state(run_id, Pending()).status.value != "ACCEPT":
            return
        output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        whose = "own" if self.server.log else "given"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, str(run_id), whose],
            env=os.environ | self.server.environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=None if os.environ.get("LESION_DEBUG") else output,
            start_new_session=True,
        )
        self.current = run_id, process, output

    def _set(self, run_id: UUID, kind: str, message: str, name: str | None = None) -> Any:
        from prefect.states import State, StateType

        state: Any = State(type=StateType(kind), name=name, message=message)
        self.client.set_flow_run_state(run_id, state, force=True)
        return state
