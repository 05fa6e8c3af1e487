"""Where the work runs: the options, and the cluster file."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from lesion_core.errors import LesionError
from lesion_core.recipes.base import Section


class Tls(Section):
    ca: str
    cert: str
    key: str


class Compute(Section):
    kind: Literal["local", "scheduler", "slurm", "kubernetes"] = "local"
    workers: int | None = Field(None, ge=1, le=100_000)  # the maximum, for a cluster that scales
    address: str | None = None
    wait: float = Field(60, gt=0)  # seconds with work to do and no worker, before giving up
    tls: Tls | None = None
    options: dict[str, Any] = Field({})  # for dask-jobqueue's or dask-kubernetes's cluster class
    manifest: str | None = None  # of a Kubernetes DaskCluster
    client: Any = None  # the user's own Dask client, in place of an address

    @property
    def scales(self) -> bool:
        return self.kind in ("slurm", "kubernetes")

    @property
    def most(self) -> int:
        return self.workers or 16

    @classmethod
    def of(cls, workers: int | None = None, scheduler: Any = None, file: Any = None) -> "Compute":
        if workers and scheduler:
            raise LesionError("Give --workers or --scheduler: a running cluster has its own size.")
        try:
            values = tomllib.loads(Path(file).read_text("utf-8-sig")) if file else {}
            values |= {"workers": workers} if workers is not None else {}
            if "client" in values:
                raise LesionError(f"{file}: `client` is not a key. Give the scheduler's `address`.")
            if scheduler:
                key = "address" if isinstance(scheduler, str) else "client"
                values |= {"kind": "scheduler", key: scheduler}
            if values.get("kind") in ("slurm", "kubernetes"):
                values.setdefault("wait", 3600)  # jobs may queue
            compute = cls.model_validate(values)
        except tomllib.TOMLDecodeError as error:
            raise LesionError(f"{file} is not valid TOML: {error}") from error
        except ValidationError as error:
            first = error.errors()[0]
            key, allowed = ".".join(map(str, first["loc"])), ", ".join(list(cls.model_fields)[:-1])
            raise LesionError(f"Cluster: {key}: {first['msg']}. The keys are: {allowed}.") from None
        if compute.kind == "scheduler" and not compute.address and compute.client is None:
            raise LesionError('Cluster: kind = "scheduler" needs an address. Set `address`.')
        if compute.kind == "kubernetes" and (compute.tls or not compute.manifest):
            raise LesionError(
                'Cluster: kind = "kubernetes" needs a manifest, and takes no [tls]: Dask\'s '
                "operator has none, so guard the pods with a NetworkPolicy."
            )
        tls = compute.tls and Tls(**{role: _beside(file, name) for role, name in compute.tls})
        manifest = compute.manifest and _beside(file, compute.manifest)
        return compute.model_copy(update={"tls": tls, "manifest": manifest})


def _beside(file: Any, name: str) -> str:
    if not (path := Path(file).absolute().parent / Path(name).expanduser()).is_file():
        raise LesionError(f"{file} names {path}, which does not exist. Correct that path.")
    return str(path)
