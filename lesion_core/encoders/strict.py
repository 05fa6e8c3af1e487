"""Make timm's loading of weights strict.

timm converts many checkpoint layouts, but only inside `create_model`. Without a classifier it then
loads non-strictly: a tensor that the file lacks stays random, and nothing is raised.
"""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lesion_core.errors import LesionError

_lock = threading.RLock()  # torch has one table of registration hooks for the whole process


class WeightsMismatch(LesionError):
    """The weights do not fit the network. `faults` is the number of bad tensors."""

    def __init__(self, message: str, faults: float = float("inf")) -> None:
        super().__init__(message)
        self.faults = faults


@dataclass
class Load:
    """A recorded call of `load_state_dict`: the network, and the shape of each given tensor."""

    network: Any = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def record(self, network: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if not prefix:
            self.network = network
            self.shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}

    def require_whole(self, architecture: str, refuse_surplus: bool = False) -> None:
        needed = self.network.state_dict()
        # Integer buffers are counters and tables of indices, which are not learned.
        missing = [k for k, v in needed.items() if k not in self.shapes and v.is_floating_point()]
        misshapen = [
            f"{name} ({self.shapes[name]} for {tuple(tensor.shape)})"
            for name, tensor in needed.items()
            if self.shapes.get(name, tensor.shape) != tensor.shape and tensor.is_floating_point()
        ]
        surplus = [name for name in self.shapes if name not in needed and self._is_layer(name)]
        faults = {
            "missing": missing,
            "of the wrong shape": misshapen,
            "left over from a larger network": surplus if refuse_surplus else [],
        }
        found = [f"Tensors {kind}: {listed(names)}." for kind, names in faults.items() if names]
        if found:
            count = sum(map(len, faults.values()))
            raise WeightsMismatch(
                f"The weights do not fit {architecture}. {' '.join(found)}", count
            )

    def _is_layer(self, name: str) -> bool:
        """Whether a tensor is in a numbered block. ResNet-34, say, is ResNet-18 plus blocks."""
        top, *inner, leaf = name.split(".") if "." in name else ("", name)
        heads = getattr(self.network, "pretrained_cfg", {}).get("classifier") or ()
        heads = [heads] if isinstance(heads, str) else heads
        owner = getattr(self.network, top, None)
        return (
            leaf in ("weight", "bias", "gamma")
            and any(part.isdigit() for part in inner)
            and all(top != head.partition(".")[0] for head in heads)
            and isinstance(owner, nn.Module)
            and any(True for _ in owner.parameters())
        )


@contextmanager
def watch_loading() -> Iterator[Load]:
    """Record the state dict, after timm's conversions, of a network built in this thread."""
    load, thread, watched = Load(), threading.get_ident(), set()
    with _lock, ExitStack() as hooks:

        def watch(parent: Any, _name: str, _child: nn.Module) -> None:
            if threading.get_ident() == thread and parent not in watched:
                watched.add(parent)
                hooks.enter_context(parent.register_load_state_dict_pre_hook(load.record))

        def from_another_thread(record: logging.LogRecord) -> bool:
            return record.thread != thread

        # timm would log every name that it does not expect, for each prefix that is tried.
        logger = logging.getLogger("timm.models._builder")
        logger.addFilter(from_another_thread)
        hooks.callback(logger.removeFilter, from_another_thread)
        hooks.enter_context(register_module_module_registration_hook(watch))
        yield load


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
