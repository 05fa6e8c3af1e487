"""The GPU path against the CPU's: agreement in float32, and images a second in each precision.

python benchmarks/gpu.py IMAGES [--encoder NAME]...
"""

import argparse
import time

import numpy as np
import torch

from lesion_core.encoders.runtimes import on_torch
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import locate, resolve
from lesion_core.extraction.compute import ImageCache
from lesion_core.imaging.views import resize
from lesion_core.machine.limits import cores
from lesion_core.use.prediction import find_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("--encoder", action="append")
    arguments = parser.parse_args()
    files = find_images([arguments.images])[0][:256]
    pixels = np.stack([resize(ImageCache(file).picture(450).pixels, (224, 224)) for file in files])
    print(torch.cuda.get_device_name())
    for name in arguments.encoder or ["convnext-tiny"]:
        exact = Encoder(weights=resolve(name), size=(224, 224), pooling="blocks")
        file = locate(exact.weights)
        expected = on_torch(file, exact, cores(), "cpu")(pixels[:16])
        for precision in ("float32", "bfloat16"):
            run = on_torch(
                file, Encoder(**exact.model_dump() | {"precision": precision}), 1, "cuda"
            )
            difference = run(pixels)[:16] - expected
            error = (np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)).max()
            start = time.perf_counter()
            for _ in range(4):
                run(pixels)
            speed = 4 * len(pixels) / (time.perf_counter() - start)
            print(f"{name} {precision}: {speed:,.0f} images a second, relative error {error:.1e}")
        # With room for a few images only, batches must shrink and give the same features.
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
        cramped = on_torch(file, exact, 1, "cuda")(pixels)[:16]
        error = np.linalg.norm(cramped - expected) / np.linalg.norm(expected)
        print(f"{name} within 1 GB: relative error {error:.1e}")
        torch.cuda.set_per_process_memory_fraction(1.0)


if __name__ == "__main__":
    main()
