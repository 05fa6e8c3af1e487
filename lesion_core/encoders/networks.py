"""The networks as torch modules: from uint8 pixels to one row of features for each image."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from lesion_core.encoders.blocks import Layout, declared_layouts, measured_layouts
from lesion_core.encoders.config import Overrides
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.strict import Load, WeightsMismatch, watch_loading
from lesion_core.errors import LesionError
from lesion_core.recipes.encoder_names import EDGES, SMALL_CNN


class SmallCnn(nn.Sequential):
    """The two-step paper's own network, up to its dense layer of 32."""

    def __init__(self, size: tuple[int, int]) -> None:
        layers: list[nn.Module] = []
        height, width = size
        for before, after in ((3, 256), (256, 128), (128, 64)):
            layers += [nn.Conv2d(before, after, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(0.3)]
            height, width = (height - 2) // 2, (width - 2) // 2
        super().__init__(*layers, nn.Flatten(), nn.Linear(64 * height * width, 32), nn.ReLU())
        self.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}


def backbone(architecture: str, size: tuple[int, int], file: Path | None) -> Any:
    """Build a network without its classifier: from a complete weights file, or else untrained."""
    if architecture not in (SMALL_CNN, EDGES):
        return create(architecture, size, Overrides.stored_in(file) if file else Overrides(), file)
    from lesion_core.imaging.edges import EdgeNetwork

    network = SmallCnn(size) if architecture == SMALL_CNN else EdgeNetwork()
    if file:
        load, state = Load(), safetensors.torch.load_file(file)
        load.record(network, state, "")
        load.require_whole(architecture)
        network.load_state_dict(state)
    return network


def create(
    architecture: str,
    size: tuple[int, int] | None,
    overrides: Overrides,
    weights: Path | dict[str, Tensor] | None = None,
    refuse_surplus: bool = False,
) -> Any:
    """Build a timm network without its classifier, for images of `size` or of its native size."""
    overlay = overrides.model_dump(include={"mean", "std"}, exclude_none=True)
    options = dict(overrides.model_args)
    options.update(num_classes=0, pretrained=weights is not None)
    if pretrained_cfg(architecture).get("fixed_input_size") and size:
        options["img_size"] = size
    if weights is not None:
        overlay |= {"file": str(weights)} if isinstance(weights, Path) else {"state_dict": weights}
        # With num_classes=1, timm tolerates a classifier even where its own weights have none.
        overlay |= {"custom_load": False, "num_classes": 1}
    if isinstance(weights, dict) and not weights:  # timm would download its own instead
        raise WeightsMismatch("It holds no tensors.")
    with watch_loading() as load:
        try:
            network = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **options)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # timm's conversions fail in any way on tensors they don't know
            if load.network is not None:
                load.require_whole(architecture)
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            if weights is None:
                raise LesionError(f"timm cannot make {architecture} ({cause}).") from error
            raise WeightsMismatch(f"The weights do not fit {architecture} ({cause}).") from error
    if weights is not None:
        if load.network is None:
            raise WeightsMismatch(f"timm loads no weights into {architecture}.")
        load.require_whole(architecture, refuse_surplus)
    network.overrides = overrides  # type: ignore[assignment]
    return network


def pretrained_cfg(architecture: str) -> dict[str, Any]:
    """timm's description of an architecture's inputs."""
    with suppress(RuntimeError):  # an unknown tag
        if timm.is_model(architecture):
            return (timm.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg()).to_dict()
    raise LesionError(
        f"timm has no network {architecture!r}. Give timm:NAME, or timm:NAME@FILE for a "
        "weights file; `timm.list_models()` has the names."
    )


def native_size(architecture: str) -> tuple[int, int]:
    _, rows, columns = pretrained_cfg(architecture)["input_size"]
    return rows, columns


def default_tag(architecture: str) -> str:
    tag = pretrained_cfg(architecture).get("tag")
    return f"{architecture}.{tag}" if tag else architecture


def to_bytes(state: Mapping[str, Tensor], overrides: Overrides | None = None) -> bytes:
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    return safetensors.torch.save(tensors, overrides.as_metadata() if overrides else None)


def block_layouts(architecture: str, overrides: Overrides) -> dict[str, Layout]:
    """The layouts of the blocks that `blocks` pooling reads. Raises if they cannot be measured."""

    def measure(side: int) -> dict[str, Layout]:
        with torch.device("meta"):
            network = create(architecture, (side, side), overrides)
            return measured_layouts(network, side, architecture)

    side = min(native_size(architecture))
    try:
        return measure(side)
    except LesionError:
        with suppress(LesionError):  # a block may have had as many rows as channels
            return measure(2 * side)
        raise


class Normalise(nn.Module):
    """Convert (batch, row, column, RGB) in 0..255 to the network's standardised input."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        settings = getattr(network, "pretrained_cfg", {"mean": (0, 0, 0), "std": (1, 1, 1)})
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(settings[name]).view(1, 3, 1, 1) * 255.0)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class Pooled(nn.Module):
    """Return a network's features as (batch, width) pieces, ending with its last layer."""

    def __init__(self, network: Any, flatten: bool, blocks: Mapping[str, Layout]) -> None:
        super().__init__()
        self.network = network
        self.flatten = self.stop_at_map = flatten
        self._pieces: list[Tensor] = []
        for name, layout in blocks.items():
            network.get_submodule(name).register_forward_hook(partial(self._pool, layout))

    def _pool(self, layout: Layout, _block: nn.Module, _inputs: Any, out: Tensor) -> None:
        if out.ndim == 3:  # a transformer's tokens, the class token first
            if layout.prefix_tokens:
                self._pieces.append(out[:, 0])
            out = out[:, layout.prefix_tokens :].transpose(1, 2).unsqueeze(3)
        elif layout.channels_last:
            out = out.permute(0, 3, 1, 2)
        mean = adaptive_avg_pool2d(out, 1)
        centred = out - mean
        self._pieces += [mean, adaptive_avg_pool2d(centred * centred, 1).sqrt()]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        self._pieces = []
        last = self.network.forward_features(images) if self.stop_at_map else self.network(images)
        pieces, self._pieces = [*self._pieces, last], []
        return tuple(piece.flatten(1) for piece in pieces)


class EncoderModule(nn.Module):
    """The whole encoder in torch, which is the reference for every other runtime."""

    def __init__(self, encoder: Encoder, file: Path | None) -> None:
        super().__init__()
        try:
            network = backbone(encoder.weights.architecture, encoder.size, file)
        except WeightsMismatch as error:
            raise LesionError(
                f"{error} Check the encoder's file and size. A model that was trained with these "
                "weights learned from random features: train it again with `lesion run`."
            ) from error
        blocks = {}
        if encoder.legacy_blocks:
            blocks = declared_layouts(network)
        elif encoder.pooling == "blocks":
            blocks = block_layouts(encoder.weights.architecture, network.overrides)
        self.normalise = Normalise(network)
        self.pooled = Pooled(network, encoder.pooling == "flatten", blocks)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([piece.float() for piece in self.pooled(self.normalise(pixels))], 1)
