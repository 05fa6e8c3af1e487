"""A small network that learns from expert masks where a lesion's border lies.

`segment` takes its probability map as the snake's initial contour and edges.
"""

import copy
import itertools
import math
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from safetensors.torch import load_file
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lesion_core.errors import LesionError
from lesion_core.machine.gpus import has_bfloat16
from lesion_core.recipes.imaging import EDGE_SIZE

SIZE = EDGE_SIZE

_WIDTH = 24
_LEARNING_RATE = 4e-3


class EdgeNetwork(nn.Module):
    """MobileNetV2 as far as stride 16, under a light decoder that returns to stride 4."""

    def __init__(self) -> None:
        super().__init__()
        trunk = timm.create_model("mobilenetv2_100", pretrained=False, features_only=True)
        parts = dict(trunk.named_children())
        self.conv_stem, self.bn1 = parts["conv_stem"], parts["bn1"]
        self.blocks = nn.Sequential(*list(parts["blocks"].children())[:5])
        self.context = nn.Linear(96, 96)
        self.from16 = _layer(96, _WIDTH, 3)
        self.from8 = _layer(32 + _WIDTH, _WIDTH, 3)
        self.from4 = nn.Sequential(_layer(24 + _WIDTH, 16, 1), nn.Conv2d(16, 1, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, SIZE, SIZE) RGB in 0..1 to (B, SIZE * SIZE) probabilities of lesion."""
        logits = self.decide(*self.describe(images))
        return _enlarge(logits, 4).sigmoid().flatten(1)

    def describe(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The frozen layers' features, at strides 4 and 8."""
        mean = images.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        deviation = images.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        stem = self.bn1(self.conv_stem((images - mean) / deviation))
        stride4 = self.blocks[1](self.blocks[0](stem))
        return stride4, self.blocks[2](stride4)

    def decide(self, stride4: Tensor, stride8: Tensor) -> Tensor:
        """The learned layers: logits at stride 4."""
        stride16 = self.blocks[4](self.blocks[3](stride8))
        stride16 = stride16 + self.context(stride16.mean((2, 3)))[..., None, None]
        merged = self.from8(torch.cat([stride8, _enlarge(self.from16(stride16), 2)], 1))
        return self.from4(torch.cat([stride4, _enlarge(merged, 2)], 1))


def fit_edges(
    images: np.ndarray, masks: np.ndarray, *, backbone: Path, epochs: int, seed: int, device: str
) -> EdgeNetwork:
    """Train the edge network on expert masks.

    Parameters
    ----------
    images, masks
        RGB uint8 of shape (N, SIZE, SIZE, 3), and bool of shape (N, SIZE, SIZE).
    backbone
        The safetensors file of timm's `mobilenetv2_100.ra_in1k`.
    epochs, seed, device
        The number of epochs, the random seed, and the torch device to train on.

    Returns
    -------
    EdgeNetwork
        On the CPU, in float32 and in evaluation mode.

    Examples
    --------
    >>> from lesion_core.encoders.weights import locate, resolve
    >>> from lesion_core.imaging.synthetic import draw
    >>> images, masks = map(np.stack, zip(*(draw(0, n, shape=(SIZE, SIZE)) for n in range(4))))
    >>> file = locate(resolve("mobilenet-v2"))
    >>> network = fit_edges(images, masks, backbone=file, epochs=1, seed=0, device="cpu")
    >>> network(torch.from_numpy(images / 255).float().permute(0, 3, 1, 2)).shape
    torch.Size([4, 16384])
    """
    if not len(images):
        raise LesionError("The edge network has no masks to learn from. Give some with --masks.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = EdgeNetwork()
    _load_backbone(network, backbone)
    network.to(device)
    for weight in network.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    # Freeze the early layers: they cost the most to train, and gain the least.
    frozen = _folded(network)

    # Few masks get small batches, so that they still give enough steps.
    batch = min(len(images), max(2, min(16, len(images) // 32)))
    batches = len(images) // batch
    optimiser = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: _warm_then_cool((step + 0.5) / (epochs * batches))
    )
    kind = torch.device(device).type
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        for rows in random.permutation(len(images))[: batches * batch].reshape(batches, batch):
            pixels, truth = _augment(images[rows], masks[rows], random)
            pixels, truth = pixels.to(device), truth.to(device)
            with torch.autocast(kind, torch.bfloat16, enabled=has_bfloat16(kind)):
                with torch.no_grad():
                    features = frozen.describe(pixels)
                logits = network.decide(*features)
            optimiser.zero_grad()
            _loss(logits.float(), truth).backward()
            optimiser.step()
            schedule.step()
    for weight in network.parameters():
        weight.data, weight.grad = weight.data.clone(memory_format=torch.contiguous_format), None
    return network.cpu().eval()


def _layer(inputs: int, outputs: int, side: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _enlarge(maps: Tensor, factor: int) -> Tensor:
    return functional.interpolate(maps, scale_factor=float(factor), mode="bilinear")


def _load_backbone(network: EdgeNetwork, backbone: Path) -> None:
    weights, state = load_file(backbone), network.state_dict()
    wanted = [name for name in state if name.startswith(("conv_stem.", "bn1.", "blocks."))]
    if bad := [k for k in wanted if k not in weights or weights[k].shape != state[k].shape]:
        raise LesionError(
            f"{backbone} does not hold MobileNetV2's weights, which the edge network starts from: "
            f"{bad[0]} is missing or of the wrong shape. "
            "Use model.safetensors of timm's mobilenetv2_100.ra_in1k."
        )
    network.load_state_dict({name: weights[name] for name in wanted}, strict=False)


def _folded(network: EdgeNetwork) -> EdgeNetwork:
    """A frozen copy, with each of the backbone's normalisations merged into its convolution."""
    frozen = copy.deepcopy(network).eval()
    for module in list(frozen.modules()):
        pairs = itertools.pairwise(list(module.named_children()))
        for (first, convolution), (second, norm) in pairs:
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, BatchNormAct2d):
                setattr(module, first, fuse_conv_bn_eval(convolution, norm))
                setattr(module, second, norm.act)
    return frozen


def _warm_then_cool(progress: float) -> float:
    return max(0, min(progress / 0.05, (1 - progress) / 0.95))


def _augment(
    images: np.ndarray, masks: np.ndarray, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Flip, zoom and tint at random. The targets are the share of lesion in each 2x2 block."""
    pixels = np.empty(images.shape, np.float32)
    truth = np.empty((len(masks), 1, SIZE // 2, SIZE // 2), np.float32)
    centre = np.full(2, (SIZE - 1) / 2)
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        linear = np.diag(random.choice([-1, 1], 2))[random.permutation(2)]
        linear = linear * math.exp(random.uniform(-0.15, 0.15))
        move = np.column_stack([linear, centre - linear @ centre + random.normal(0, 4, 2)])
        both = np.dstack([image, mask.astype(np.uint8) * 255])
        both = cv2.warpAffine(both, move, (SIZE, SIZE), borderMode=cv2.BORDER_REPLICATE)
        tint = np.exp(random.normal(0, 0.06, 3) + random.normal(0, 0.08))
        pixels[index] = cv2.transform(both, np.eye(3, 4) * tint[:, None])
        truth[index, 0] = cv2.resize(both[..., 3], truth.shape[2:], interpolation=cv2.INTER_AREA)
    return torch.from_numpy(pixels / 255).permute(0, 3, 1, 2), torch.from_numpy(truth / 255)


def _loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy, plus a soft Jaccard that makes a small lesion count as much as a large one."""
    logits = _enlarge(logits, 2)
    predicted = logits.sigmoid()
    shared = (predicted * truth).sum((1, 2, 3))
    union = (predicted + truth).sum((1, 2, 3)) - shared
    jaccard = (shared + 1) / (union + 1)
    return functional.binary_cross_entropy_with_logits(logits, truth) + 1 - jaccard.mean()
