"""Find a complete network in a user's checkpoint, and convert it to safetensors."""

import argparse
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor

from lesion_core.encoders.config import Config, Overrides
from lesion_core.encoders.networks import create, native_size, pretrained_cfg, to_bytes
from lesion_core.encoders.strict import WeightsMismatch, listed
from lesion_core.errors import LesionError
from lesion_core.recipes.encoder_names import TIMM_NAMES
from lesion_core.store.keys import checksum

State = dict[str, Tensor]
# Compiling or sharding a network's parts puts these in the middle of its tensors' names.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def read_checkpoint(architecture: str, path: Path, config: Config | None) -> tuple[str, bytes]:
    """Return the architecture's full name, and the checkpoint's weights as safetensors.

    Only tensors are read from pickles. A file that timm loads completely with its default
    settings keeps its tensors and their names, and so its checksum.
    """
    architecture = _full_name(architecture, config)
    try:
        chosen = _as_timm_reads(path)
        stored = Overrides.stored_in(path) if path.suffix == ".safetensors" else None
    except Exception as error:  # unpickling can fail in any way
        raise LesionError(
            "It is not a file of weights, or holds objects that are unsafe to load "
            f"({textwrap.shorten(str(error), 200)}). Save the tensors alone: "
            "torch.save(model.state_dict(), FILE)."
        ) from error
    overrides = _changed_settings(config, architecture) if config else stored or Overrides()
    state = _flatten(chosen)
    try:
        found = _find_network(architecture, state, overrides)
    except WeightsMismatch:
        if stored is not None or (whole := _flatten(_unpickle(path))).keys() == state.keys():
            raise
        found = _find_network(architecture, whole, overrides)
    if overrides.model_args and not _args_change_output(architecture, found, overrides):
        overrides = overrides.model_copy(update={"model_args": {}})
    if overrides == stored and found.keys() == chosen.keys():
        return architecture, path.read_bytes()
    return architecture, to_bytes(found, overrides)


def _full_name(architecture: str, config: Config | None) -> str:
    architecture = TIMM_NAMES.get(architecture, architecture)
    name, _, tag = architecture.partition(".")
    if config and tag == config.tag:
        try:
            pretrained_cfg(architecture)
        except LesionError:  # a tag of the user's own
            return name
    return architecture


def _as_timm_reads(path: Path) -> Mapping[str, Any]:
    """Load as timm does: `state_dict_ema`, `model_ema`, `state_dict` or `model`, in that order."""
    try:
        return timm.models.load_state_dict(str(path), weights_only=True)
    except (AttributeError, TypeError):  # such a key holds something other than tensors
        return _flatten(_unpickle(path))


def _unpickle(path: Path) -> Any:
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _flatten(value: Any, name: str = "") -> State:
    if isinstance(value, Tensor):
        return {_INNER_WRAPPERS.sub("", name): value}
    state: State = {}
    for key, inner in value.items() if isinstance(value, Mapping) else ():
        state |= _flatten(inner, f"{name}.{key}" if name else str(key))
    return state


def _find_network(architecture: str, state: State, overrides: Overrides) -> State:
    """Find the one prefix that holds the whole network, and return its tensors without it."""
    with torch.device("meta"):
        parameters = list(dict(create(architecture, None, overrides).named_parameters()))
    found: dict[str, tuple[str, State]] = {}
    misfits = []
    for prefix in _prefixes(state, parameters):
        part = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        try:
            network = _load(architecture, part, overrides)
        except WeightsMismatch as misfit:
            misfits.append(misfit)
            continue
        if not prefix:
            return part
        found.setdefault(checksum(to_bytes(network.state_dict())), (prefix, part))
    if not found:
        raise min(misfits, key=lambda misfit: misfit.faults)
    if len(found) > 1:
        prefixes = [prefix.removesuffix(".") for prefix, _ in found.values()]
        raise LesionError(
            f"It holds {len(found)} different {architecture} networks: {listed(prefixes)}. "
            "Save the one to use in a file of its own."
        )
    return next(iter(found.values()))[1]


def _prefixes(state: State, parameters: list[str]) -> Iterator[str]:
    """Yield "", then each prefix that holds the first parameter or half a network's tensors."""
    counts = Counter(name[: dot.end()] for name in state for dot in re.finditer(r"\.", name))
    yield ""
    for prefix, count in counts.items():
        if prefix + parameters[0] in state or count >= len(parameters) // 2:
            yield prefix


def _load(architecture: str, state: State, overrides: Overrides) -> Any:
    """Load at the native size. Size-dependent tensors are checked later, at the recipe's size."""
    state = dict(sorted(state.items()))  # as safetensors keeps them
    rows, columns = native_size(architecture)
    if pretrained_cfg(architecture).get("fixed_input_size"):
        with suppress(LesionError), torch.device("meta"):
            native, doubled = (
                create(architecture, size, overrides).state_dict()
                for size in ((rows, columns), (2 * rows, 2 * columns))
            )
            for name in state.keys() & native.keys() & doubled.keys():
                if native[name].shape not in (doubled[name].shape, state[name].shape):
                    state[name] = torch.zeros_like(native[name], device="cpu")
    return create(architecture, None, overrides, state, refuse_surplus=True).eval()


def _changed_settings(config: Config, architecture: str) -> Overrides:
    defaults, given = pretrained_cfg(architecture), config.overrides
    changed = {
        name: value
        for name, value in (("mean", given.mean), ("std", given.std))
        if value and not np.allclose(value, defaults[name], rtol=0, atol=1e-6)
    }
    args = {"global_pool": config.global_pool} | given.model_args
    with torch.device("meta"):
        pool = getattr(create(architecture, None, Overrides()), "global_pool", None)
    if not args["global_pool"] or args["global_pool"] == pool:
        del args["global_pool"]
    return Overrides(**changed, model_args=args)


def _args_change_output(architecture: str, state: State, overrides: Overrides) -> bool:
    try:
        networks = [_load(architecture, state, each) for each in (overrides, Overrides())]
    except WeightsMismatch:
        return True
    seeded = torch.Generator().manual_seed(0)
    image = torch.randn(1, 3, *native_size(architecture), generator=seeded)
    with torch.no_grad():
        return not torch.equal(*(network(image) for network in networks))
