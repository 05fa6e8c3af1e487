"""A network's blocks, and where the channels and the class token lie in their outputs."""

import math
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from lesion_core.errors import LesionError

_LISTS = (nn.Sequential, nn.ModuleList)
_MOST_PREFIX_TOKENS = 16


class Layout(NamedTuple):
    """The layout of a block's output, which is a feature map or (batch, token, channel)."""

    channels_last: bool = False
    prefix_tokens: int = 0  # the class token and any registers, which come before the patches


def blocks_of(network: Any) -> list[nn.Module]:
    """List the residual blocks or, in a network without a flat list of them, each stage's end."""
    stages = getattr(network, "blocks", None) or getattr(network, "stages", None)
    if stages is None and hasattr(network, "layer4"):
        stages = [network.layer1, network.layer2, network.layer3, network.layer4]
    if isinstance(stages, (list, *_LISTS)):
        inner = [getattr(stage, "blocks", stage) for stage in stages]
        return [block for s in inner for block in (s if isinstance(s, _LISTS) else [s])]
    if isinstance(network, timm.models.vgg.VGG):  # pooled maps are a quarter of the size
        return [layer for layer in network.features if isinstance(layer, nn.MaxPool2d)]
    return [network.get_submodule(info["module"]) for info in network.feature_info]


def declared_layouts(network: Any) -> dict[str, Layout]:
    """Each block's layout by name, assuming the layout that the network declares for its output."""
    channels_last = getattr(network, "output_fmt", None) == "NHWC"
    layout = Layout(channels_last, getattr(network, "num_prefix_tokens", 0))
    names = {module: name for name, module in network.named_modules()}
    return {names[block]: layout for block in blocks_of(network)}


def measured_layouts(network: Any, side: int, architecture: str) -> dict[str, Layout]:
    """Each block's layout by name, measured from its output shape for a square image.

    The two equal axes are then rows and columns, and the patch tokens are a square number.
    The network needs no weights: it may be on torch's meta device.
    """
    try:
        outputs = _outputs(network, side)
        return {name: _layout(block, out, outputs) for name, (block, out) in outputs.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise LesionError(
            f'{architecture} does not allow pooling = "blocks" ({str(error)[:200]}). '
            'Set pooling = "last" for it, or use another encoder.'
        ) from error


def _outputs(network: Any, side: int) -> dict[str, tuple[nn.Module, Any]]:
    lists = (block if isinstance(block, nn.ModuleList) else [block] for block in blocks_of(network))
    blocks = [block for each in lists for block in each]
    names = {module: name for name, module in network.named_modules()}
    calls: list[tuple[nn.Module, Any]] = []
    for block in blocks:
        block.register_forward_hook(lambda block, _inputs, out: calls.append((block, out)))
    with torch.no_grad():
        network.eval()(torch.zeros(1, 3, side, side))
    if not blocks or {block for block, _ in calls} != set(blocks):
        raise ValueError("its blocks cannot be found")
    if not all(isinstance(out, Tensor) and out.ndim in (3, 4) for _, out in calls):
        raise ValueError("its blocks give neither one map of features nor tokens")
    return {names[block]: (block, out) for block, out in calls}


def _layout(block: nn.Module, out: Tensor, outputs: dict[str, tuple[nn.Module, Any]]) -> Layout:
    if len(out) != 1:
        raise ValueError("its blocks work on parts of an image")
    if out.ndim == 3:
        prefix = out.shape[1] - math.isqrt(out.shape[1]) ** 2
        widths = {length for weight in block.parameters() for length in weight.shape}
        if prefix > _MOST_PREFIX_TOKENS or (widths and out.shape[2] not in widths):
            raise ValueError("its tokens are no grid of patches")
        return Layout(prefix_tokens=prefix)
    # A map with as many channels as rows is ambiguous, so other blocks of its class decide.
    shapes = [out.shape]
    if len(set(out.shape[1:])) == 1:
        shapes = [other.shape for peer, other in outputs.values() if type(peer) is type(block)]
    square = {(shape[1] == shape[2], shape[2] == shape[3]) for shape in shapes} - {(True, True)}
    if square not in ({(True, False)}, {(False, True)}):
        raise ValueError("its blocks' channels cannot be told from their rows")
    return Layout(channels_last=square == {(True, False)})
