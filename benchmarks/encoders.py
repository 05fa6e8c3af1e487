"""Each encoder on one core: time, agreement with torch, and distance from the processor's peak.

python benchmarks/encoders.py IMAGES [--precision NAME] [ENCODER...]
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino
import torch
from harness import pictures
from openvino import opset13
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lesion_core.encoders.loading import converted, load
from lesion_core.encoders.networks import EncoderModule
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import locate, resolve
from lesion_core.imaging.decode import decode
from lesion_core.imaging.views import resize

NAMES = "mobilenet-v2 mobilenet-v3 densenet121 resnet50 vgg16 convnext-tiny dinov2-small"


def fastest(run: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def peak(side: int = 1536) -> float:
    """Operations a second in a large float32 matrix product."""
    matrix = np.random.default_rng(0).random((side, side), np.float32)
    rows = opset13.parameter([side, side], np.float32)
    model = openvino.Model(opset13.matmul(rows, matrix, False, True), [rows])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    run = openvino.Core().compile_model(model, "CPU", settings)
    return 2 * side**3 / fastest(lambda: run(matrix, share_inputs=True, share_outputs=True), 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES.split())
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_intermixed_args()
    files = pictures(arguments.images)[:32]
    pixels = np.stack([resize(decode(file.read_bytes()).pixels, (224, 224)) for file in files])
    best = peak()
    print(f"Peak {best / 1e9:.0f} GFLOP/s\n| Encoder | Runtime | ms | Share of peak | Error |")
    for name in arguments.names:
        encoder = Encoder(weights=resolve(name), size=(224, 224), precision=arguments.precision)
        (run,) = load([encoder], [], 1).values()
        module = EncoderModule(encoder, locate(encoder.weights))
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            expected = module(torch.from_numpy(pixels[:4])).numpy()
        errors = np.linalg.norm(run(pixels[:4]) - expected, axis=1) / np.linalg.norm(
            expected, axis=1
        )
        seconds = fastest(lambda run=run: run(pixels)) / len(pixels)
        runtime = json.loads((converted(encoder) / "runtime.json").read_text())["runtime"]
        share = counter.get_total_flops() / 4 / seconds / best
        print(f"| {name} | {runtime} | {1000 * seconds:.1f} | {share:.0%} | {errors.max():.0e} |")


if __name__ == "__main__":
    main()
