"""The networks as torch modules: from uint8 pixels to one row of features for each image."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from lesion_core.encoders.names import EDGES, SMALL_CNN, TIMM_NAMES
from lesion_core.encoders.spec import Encoder
from lesion_core.errors import LesionError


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
    """A network without its classifier. With no file it is untrained."""
    if architecture in (SMALL_CNN, EDGES):
        from lesion_core.imaging.edges import EdgeNetwork

        network = SmallCnn(size) if architecture == SMALL_CNN else EdgeNetwork()
        if file:
            network.load_state_dict(safetensors.torch.load_file(file))
        return network
    _check_known(architecture)
    options: dict[str, Any] = {"num_classes": 0, "pretrained": file is not None}
    if file:
        options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": False}
    if getattr(timm.get_pretrained_cfg(architecture), "fixed_input_size", False):
        options["img_size"] = size
    try:
        return timm.create_model(architecture, **options)
    except (RuntimeError, KeyError) as error:
        raise LesionError(f"The weights do not fit {architecture}: {str(error)[:300]}") from error


def default_tag(architecture: str) -> str:
    _check_known(architecture)
    tag = getattr(timm.get_pretrained_cfg(architecture), "tag", None)
    return f"{architecture}.{tag}" if tag else architecture


def read_checkpoint(architecture: str, path: Path) -> tuple[str, bytes]:
    """A user's weights as safetensors. Pickles are read for their tensors only."""
    architecture = TIMM_NAMES.get(architecture, architecture)
    _check_known(architecture)
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:
        raise LesionError(f"{path} is not a file of weights: {str(error)[:200]}") from error
    return architecture, path.read_bytes() if path.suffix == ".safetensors" else to_bytes(state)


def to_bytes(state: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in state.items()})


def _check_known(architecture: str) -> None:
    if not timm.is_model(architecture):
        raise LesionError(
            f"timm has no network {architecture!r}. Give timm:NAME, or timm:NAME@FILE for a "
            "weights file; `timm.list_models()` has the names."
        )


class Normalise(nn.Module):
    """(batch, row, column, RGB) in 0..255 to what the network was trained on."""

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
    """A network's features as a list of (batch, width) pieces, its last layer last."""

    def __init__(self, network: Any, pooling: str) -> None:
        super().__init__()
        self.network = network
        self.flatten = pooling == "flatten"
        self.stop_at_map = self.flatten
        self._pieces: list[Tensor] = []
        for block in blocks_of(network) if pooling == "blocks" else []:
            block.register_forward_hook(self._pool)

    def _pool(self, _block: nn.Module, _inputs: Any, out: Tensor) -> None:
        if out.ndim == 3:  # a transformer's tokens, the class token first
            skipped = getattr(self.network, "num_prefix_tokens", 0)
            if skipped:
                self._pieces.append(out[:, 0])
            out = out[:, skipped:].transpose(1, 2).unsqueeze(3)
        elif getattr(self.network, "output_fmt", None) == "NHWC":
            out = out.permute(0, 3, 1, 2)
        pool: Callable[..., Tensor] = nn.functional.adaptive_avg_pool2d
        mean = pool(out, 1)
        centred = out - mean
        self._pieces += [mean, pool(centred * centred, 1).sqrt()]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        self._pieces = []
        last = self.network.forward_features(images) if self.stop_at_map else self.network(images)
        pieces, self._pieces = [*self._pieces, last], []
        return tuple(piece.flatten(1) for piece in pieces)


def blocks_of(network: Any) -> list[nn.Module]:
    """Each residual block or, in a network without a flat list of them, each stage's end."""
    stages = getattr(network, "blocks", None) or getattr(network, "stages", None)
    if stages is None and hasattr(network, "layer4"):
        stages = [network.layer1, network.layer2, network.layer3, network.layer4]
    if stages is not None:
        inner = [getattr(stage, "blocks", stage) for stage in stages]
        lists = (nn.Sequential, nn.ModuleList)
        return [block for s in inner for block in (s if isinstance(s, lists) else [s])]
    if isinstance(network, timm.models.vgg.VGG):  # after pooling, a quarter is left to read
        return [layer for layer in network.features if isinstance(layer, nn.MaxPool2d)]
    return [network.get_submodule(info["module"]) for info in network.feature_info]


class EncoderModule(nn.Module):
    """The reference that every runtime must agree with."""

    def __init__(self, encoder: Encoder, file: Path | None) -> None:
        super().__init__()
        network = backbone(encoder.weights.architecture, encoder.size, file)
        self.normalise = Normalise(network)
        self.pooled = Pooled(network, encoder.pooling)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([piece.float() for piece in self.pooled(self.normalise(pixels))], 1)
