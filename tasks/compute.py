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
    workers: int | None = Field(None, ge=1, le=100_000)  # the most, where a cluster scales
    address: str | None = None
    wait: float = Field(60, gt=0)  # seconds with work to do and no worker, before giving up
    tls: Tls | None = None
    options: dict[str, Any] = Field({})  # for dask-jobqueue's or dask-kubernetes's cluster class

    @classmethod
    def of(
        cls, workers: int | None = None, scheduler: str | None = None, file: Any = None
    ) -> "Compute":
        if workers and scheduler:
            raise LesionError("Give --workers or --scheduler: a running cluster has its own size.")
        try:
            values = tomllib.loads(Path(file).read_text("utf-8-sig")) if file else {}
            values |= {"workers": workers} if workers is not None else {}
            values |= {"kind": "scheduler", "address": scheduler} if scheduler else {}
            if values.get("kind") in ("slurm", "kubernetes"):
                values.setdefault("wait", 3600)  # jobs may queue
            compute = cls.model_validate(values)
        except tomllib.TOMLDecodeError as error:
            raise LesionError(f"{file} is not valid TOML: {error}") from error
        except ValidationError as error:
            first = error.errors()[0]
            key, allowed = ".".join(map(str, first["loc"])), ", ".join(cls.model_fields)
            raise LesionError(f"Cluster: {key}: {first['msg']}. The keys are: {allowed}.") from None
        if compute.kind == "scheduler" and not compute.address:
            raise LesionError('Cluster: kind = "scheduler" needs an address.')
        return compute
