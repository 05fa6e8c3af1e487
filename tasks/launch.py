"""Starting Dask clusters, or finding a running one."""

import gc
import logging
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import dask
import yaml
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from lesion_core import USAGE_REPORTS_OFF
from lesion_core.errors import LesionError, describe
from lesion_core.machine.gpus import gpus
from lesion_core.machine.limits import cores, memory
from lesion_tasks.compute import Compute, Tls
from lesion_tasks.worker import THREADS_VARIABLE

_WORKER_MEMORY, _STARTS = 2 << 30, 4
_LOOPBACK = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
# Networks cannot spill to disk, so a worker that paused for memory would never wake.
_JOB_ENVIRONMENT = USAGE_REPORTS_OFF | {"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False"}
# Kubernetes enforces a pod's memory limit. Dask would scale that limit by the pod's share of the
# node's cores, and kill a worker that needs more.
_POD_ENVIRONMENT = _JOB_ENVIRONMENT | {
    f"DASK_DISTRIBUTED__WORKER__MEMORY__{action}": "False"
    for action in ("TARGET", "SPILL", "TERMINATE")
}
_LOCAL_SETTINGS = {
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1d",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    # Dask's own setting hands every image-sized array back to the system, to be faulted in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 128 << 20,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.allowed-failures": 0,  # the driver looks for the cause instead
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.worker-ttl": None,
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "logging": {"distributed": "critical"},
}
_settings, _settings_lock, _local_clusters = ExitStack(), threading.Lock(), list[None]()


def connect(compute: Compute, stack: ExitStack, most: int | None = None) -> Client:
    """Start or join a cluster of at most `most` workers. `stack` closes whatever is started."""
    if compute.client is not None:
        if not isinstance(compute.client, Client) or compute.client.asynchronous:
            raise LesionError("`scheduler` must be an address, or a synchronous Dask `Client`.")
        if compute.client.status != "running":
            raise LesionError("The Dask `Client` is closed. Give one that is connected.")
        return compute.client  # it is the user's, so it stays open
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    if compute.kind == "local":
        cluster = _local(stack, compute.workers, most)
        return stack.enter_context(Client(cluster, set_as_default=False))
    if compute.kind == "scheduler":
        # Dask deadlocks if a client that failed to connect is collected while another starts.
        gc.collect()
        try:
            options = {"security": security_of(compute.tls), "timeout": 15, "set_as_default": False}
            return stack.enter_context(Client(compute.address, **options))
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise LesionError(
                f"Cannot reach a Dask scheduler at {compute.address} ({error}). Check the address "
                "and, for tls://, the certificates."
            ) from error
    try:
        cluster = (_slurm if compute.kind == "slurm" else _kubernetes)(stack, compute)
        cluster.adapt(minimum=0, maximum=min(compute.most, most or compute.most))
        return stack.enter_context(Client(cluster, set_as_default=False))
    except ImportError as error:
        raise LesionError(f"Install Lesionflow's `{compute.kind}` extra: {error}.") from error
    except Exception as error:  # each of these libraries has errors of its own
        cause = " ".join(describe(error).split())
        raise LesionError(f"Cannot start the {compute.kind} cluster: {cause}") from error


def local_size(wanted: int | None) -> int:
    """The number of local workers: one for each GPU, or else each core that there is memory for."""
    return wanted or len(gpus()) or max(1, min(cores(), memory() // _WORKER_MEMORY))


def _slurm(stack: ExitStack, compute: Compute) -> Any:
    # On import it would make Ctrl-C exit with status 0, which also fails off the main thread.
    with patch("signal.signal"):
        from dask_jobqueue import SLURMCluster

    # One worker to a job: Dask does not replace an expired job that held several.
    options: dict[str, Any] = {"processes": 1} | compute.options
    exports = [f"export {name}={value}" for name, value in _JOB_ENVIRONMENT.items()]
    dashboard = _LOOPBACK["dashboard_address"]
    options["job_script_prologue"] = exports + options.get("job_script_prologue", [])
    defaults = {"dashboard_address": dashboard, "dashboard": False}
    options["scheduler_options"] = defaults | options.get("scheduler_options", {})
    extra = ["--dashboard-address", dashboard, "--no-dashboard"]
    options["worker_extra_args"] = extra + options.get("worker_extra_args", [])
    shared = Path(options.get("shared_temp_directory", "~")).expanduser()
    try:
        security = security_of(compute.tls or throw_away_tls(stack, shared))
    except OSError as error:
        raise LesionError(
            f"the workers' key cannot be written to {shared} ({error.strerror}). Under [options], "
            "set shared_temp_directory to a folder that this machine and the nodes share."
        ) from error
    cluster = SLURMCluster(**options, security=security, silence_logs="critical")

    @stack.callback
    def close() -> None:
        with suppress(AssertionError):  # Dask's last check fails if SLURM has refused a job
            cluster.close()

    # Scaling would only log a refusal, and the run would wait for workers that never come.
    trial = ["sbatch", "--test-only"]
    answer = subprocess.run(trial, input=cluster.job_script(), capture_output=True, text=True)
    if answer.returncode:
        raise LesionError(answer.stderr)
    return cluster


def _kubernetes(stack: ExitStack, compute: Compute) -> Any:
    from dask_kubernetes.operator import KubeCluster

    # dask-kubernetes's default pods can mount no data, and run `dask-scheduler` and `dask-worker`,
    # which Dask no longer installs.
    manifest = manifest_for_run(Path(str(compute.manifest)))
    options = {"namespace": manifest["metadata"].get("namespace"), "quiet": True} | compute.options
    return stack.enter_context(KubeCluster(custom_cluster_spec=manifest, **options))


def manifest_for_run(file: Path) -> dict[str, Any]:
    """Read a user's DaskCluster, and add a unique name and the variables that our pods need."""
    manifest = yaml.safe_load(file.read_bytes())
    # A second run must not join, and then remove, the cluster of the first.
    name = manifest["metadata"]["name"] = f"{manifest['metadata']['name']}-{uuid.uuid4().hex[:6]}"
    manifest["spec"]["scheduler"]["service"]["selector"]["dask.org/cluster-name"] = name
    for role in ("scheduler", "worker"):
        for container in manifest["spec"][role]["spec"]["containers"]:
            variables = [{"name": key, "value": value} for key, value in _POD_ENVIRONMENT.items()]
            container["env"] = variables + container.get("env", [])
    return manifest


def throw_away_tls(stack: ExitStack, parent: Path | None = None) -> Tls:
    """Create a temporary certificate that only this user can read. `stack` deletes it."""
    folder = stack.enter_context(TemporaryDirectory(prefix=".lesionflow-", dir=parent))
    made, cert, key = Security.temporary(), Path(folder, "cert.pem"), Path(folder, "key.pem")
    cert.write_text(made.tls_ca_file)
    key.write_text(made.tls_client_key)
    return Tls(ca=str(cert), cert=str(cert), key=str(key))


def security_of(tls: Tls | None) -> Security | None:
    if not tls:
        return None
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_{kind}": getattr(tls, kind) for role in roles for kind in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=tls.ca, **files)


def _local(stack: ExitStack, wanted: int | None, most: int | None) -> SpecCluster:
    """Start a local cluster on loopback, with TLS: whoever reaches a scheduler can run code."""
    count, devices = local_size(wanted), gpus()
    count = count if wanted else min(count, most or count)
    threads = max(1, cores() // count) if devices or not wanted else 1
    stack.enter_context(_process_settings())
    shared = _LOOPBACK | {"security": Security.temporary()}
    workers = {}
    for index in range(count):
        env = {THREADS_VARIABLE: str(threads)}
        env["CUDA_VISIBLE_DEVICES"] = devices[index % len(devices)] if devices else ""
        # No memory limit: networks cannot spill, so a paused worker would never wake.
        options = {"nthreads": 1, "memory_limit": 0, "env": env, "silence_logs": logging.CRITICAL}
        workers[index] = {"cls": Nanny, "options": shared | options}
    scheduler = {"cls": Scheduler, "options": shared | {"port": 0, "dashboard": False}}
    for _ in range(_STARTS):  # Dask replaces a worker that dies, but not while it is starting
        with suppress(RuntimeError):
            return stack.enter_context(SpecCluster(workers, scheduler, security=shared["security"]))
    raise LesionError("Workers die as they start, perhaps for lack of memory. Try fewer --workers.")


@contextmanager
def _process_settings() -> Iterator[None]:
    """Local clusters change this process's settings. Where they overlap, the last restores them."""
    with _settings_lock:
        if not _local_clusters:
            _settings.enter_context(dask.config.set(_LOCAL_SETTINGS))
            _settings.enter_context(_main_hidden())
            _settings.callback(_restore_environment, dict(os.environ))
        _local_clusters.append(None)
    try:
        yield
    finally:
        with _settings_lock:
            _local_clusters.pop()
            if not _local_clusters:
                _settings.close()


def _restore_environment(before: dict[str, str]) -> None:
    """Undo the workers' thread limits, which Dask sets in this process's environment."""
    for name in dask.config.get("distributed.nanny.pre-spawn-environ"):
        os.environ.pop(name, None)
        os.environ.update({name: before[name]} if name in before else {})


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Keep each new worker from running the user's script again, as `multiprocessing` would."""
    main = vars(sys.modules["__main__"])
    hidden = {name: main.pop(name) for name in main.keys() & {"__file__", "__spec__"}}
    main["__spec__"] = None
    try:
        yield
    finally:
        main.update(hidden)
