"""The `config.json` that timm saves beside a network's weights."""

import json
import logging
from pathlib import Path
from typing import Any

import safetensors
from pydantic import BaseModel, Field, PositiveFloat, ValidationError, field_validator

from lesion_core.errors import LesionError
from lesion_core.recipes.base import Section

log = logging.getLogger(__name__)
_METADATA_KEY = "lesionflow"
# The recipe sets the size, the classifier is dropped, and the rest say nothing about the features.
_UNUSED_ARGS = {"img_size", "num_classes", "scriptable", "exportable", "no_jit"}
_LOADER_ARGS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "model_name")


class Overrides(Section):
    """Settings in which a network differs from timm's defaults for its architecture.

    They are stored as safetensors metadata, so they travel with the weights and their checksum.
    """

    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    model_args: dict[str, Any] = Field(default_factory=dict)

    @field_validator("model_args")
    @classmethod
    def _describe_a_network(cls, args: dict[str, Any]) -> dict[str, Any]:
        if loading := [name for name in args if name.startswith(_LOADER_ARGS)]:
            raise ValueError(f"{loading[0]} is not a setting of a network")
        if args.get("in_chans", 3) != 3:
            raise ValueError("in_chans must be 3, for RGB images")
        return {name: args[name] for name in sorted(args.keys() - _UNUSED_ARGS)}

    @classmethod
    def stored_in(cls, file: Path) -> "Overrides":
        with safetensors.safe_open(file, "numpy") as opened:
            return cls.model_validate_json((opened.metadata() or {}).get(_METADATA_KEY, "{}"))

    def as_metadata(self) -> dict[str, str] | None:
        return None if self == Overrides() else {_METADATA_KEY: self.model_dump_json()}


class Config(BaseModel):
    """The parts of `config.json` that affect features."""

    architecture: str | None = None
    tag: str | None = None
    global_pool: str | None = None
    overrides: Overrides = Overrides()


def read_config(weights_file: Path, architecture: str | None = None) -> Config | None:
    """Read the config beside a weights file; None if it is absent or for another architecture."""
    path = weights_file.with_name("config.json")
    if not path.is_file():
        return None
    try:
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            return None
        described = str(settings.get("architecture") or "").partition(".")[0]
        if architecture and described and described != architecture.partition(".")[0]:
            log.warning("%s is not used: it describes %s, not %s.", path, described, architecture)
            return None
        inputs = settings | (settings.get("pretrained_cfg") or {})  # older files are flat
        overrides = {name: inputs.get(name) for name in ("mean", "std")}
        return Config(
            architecture=settings.get("architecture"),
            tag=(settings.get("pretrained_cfg") or {}).get("tag"),
            global_pool=settings.get("global_pool"),
            overrides=Overrides(**overrides, model_args=settings.get("model_args") or {}),
        )
    except (ValueError, TypeError) as error:
        cause = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"{first['loc'][0]}: {first['msg']}"
        raise LesionError(
            f"{path} cannot be used ({cause}). It says how the weights beside it are run, so "
            "correct it or move it away."
        ) from error
