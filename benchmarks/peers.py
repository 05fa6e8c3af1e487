"""The usual ways to extract features, written fairly and given all cores.

    python benchmarks/peers.py plain|compiled|ray IMAGES

None of them enhances or segments. Each prints its seconds without start-up, as JSON.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms

NETWORKS = ("densenet121.tv_in1k", "mobilenetv2_100.ra_in1k", "vgg16.tv_in1k")
BATCH = 8  # on a CPU, larger batches fall out of the cache and are slower
CORES = len(os.sched_getaffinity(0))
PREPARE = transforms.Compose(
    [
        transforms.Resize((224, 224)),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class Images(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> torch.Tensor:
        return PREPARE(Image.open(self.paths[at]).convert("RGB"))


def networks() -> list[Any]:
    return [timm.create_model(name, pretrained=True, num_classes=0).eval() for name in NETWORKS]


def encode(models: list[Any], batch: torch.Tensor) -> np.ndarray:
    with torch.inference_mode():
        return torch.cat([model(batch) for model in models], 1).numpy()


def loop(paths: list[Path], compiled: bool) -> tuple[np.ndarray, float]:
    models = networks()
    layout = torch.channels_last if compiled else torch.contiguous_format
    if compiled:
        from torch._inductor import config

        config.freezing = True  # folds and prepacks the weights, as the CPU guide advises
        models = [torch.compile(model.to(memory_format=layout)) for model in models]
        encode(models, torch.zeros(BATCH, 3, 224, 224).contiguous(memory_format=layout))
    start = time.perf_counter()
    loader = torch.utils.data.DataLoader(Images(paths), BATCH, num_workers=min(CORES, 4))
    rows = [encode(models, batch.contiguous(memory_format=layout)) for batch in loader]
    return np.concatenate(rows), time.perf_counter() - start


class Actor:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.models = networks()

    def __call__(self, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        images = Images(list(batch["item"]))
        return {
            "features": encode(self.models, torch.stack([images[at] for at in range(len(images))]))
        }


def with_ray(paths: list[Path]) -> tuple[np.ndarray, float]:
    """An actor to a core. Each decodes its own images, so that no core is kept for reading."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    ray.init(
        num_cpus=CORES, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1"
    )
    start = time.perf_counter()
    data = ray.data.from_items(list(map(str, paths)), override_num_blocks=-(-len(paths) // BATCH))
    pool = ray.data.ActorPoolStrategy(size=CORES)
    data = data.map_batches(Actor, batch_size=BATCH, compute=pool, num_cpus=1)
    rows = [batch["features"] for batch in data.iter_batches()]
    return np.concatenate(rows), time.perf_counter() - start


if __name__ == "__main__":
    kind, files = sys.argv[1], sorted(Path(sys.argv[2]).glob("*.jpg"))
    features, seconds = with_ray(files) if kind == "ray" else loop(files, kind == "compiled")
    assert features.shape == (len(files), 1024 + 1280 + 4096)
    print(json.dumps({"seconds": seconds}))
