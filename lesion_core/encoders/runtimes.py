"""The runtimes. Each takes (batch, row, column, RGB) uint8 and gives (batch, width) float32."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from lesion_core.encoders.processor import require_arithmetic
from lesion_core.encoders.spec import Encoder
from lesion_core.errors import LesionError
from lesion_core.machine.gpus import has_bfloat16

Runtime = Callable[[np.ndarray], np.ndarray]
RECORD = "runtime.json"
_bindings_ready = threading.Event()


def on_openvino(folder: Path, encoder: Encoder, threads: int) -> Runtime:
    import openvino

    require_arithmetic(encoder.precision)
    core = openvino.Core()
    low = encoder.precision == "bfloat16"
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if low else "f32",  # else it picks bf16 by itself
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": threads,  # one image to a core keeps its activations in that core's cache
        "ENABLE_CPU_PINNING": False,  # else every worker pins itself to the first core
    }
    model = core.compile_model(folder / "model.xml", "CPU", settings)
    local, pool = threading.local(), ThreadPoolExecutor(threads)
    shape = tuple(model.input().shape)

    def one(batch: np.ndarray) -> np.ndarray:
        if not hasattr(local, "request"):
            local.request = model.create_infer_request()
        return local.request.infer([np.resize(batch, shape)], share_inputs=True)[0][: len(batch)]

    def run(pixels: np.ndarray) -> np.ndarray:
        batches = np.split(pixels, range(shape[0], len(pixels), shape[0]))
        return np.concatenate(list((pool.map if threads > 1 else map)(one, batches)))

    # The bindings set themselves up on first use, and deadlock if two threads get there at once.
    if not _bindings_ready.is_set():
        one(np.zeros(shape, np.uint8))
        _bindings_ready.set()
    return run


def on_ncnn(folder: Path, _encoder: Encoder, threads: int) -> Runtime:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    stem = folder / "model.ncnn"
    if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
        raise RuntimeError("ncnn cannot load the converted network")
    outputs = sorted(net.output_names(), key=lambda name: int(name.removeprefix("out")))
    # Mapped, so that all workers on a machine share one copy.
    arrays = {path.stem: np.load(path, mmap_mode="r") for path in folder.glob("*.npy")}

    def one(image: np.ndarray) -> list[np.ndarray]:
        planes = np.ascontiguousarray(image.transpose(2, 0, 1), np.float32)
        planes -= arrays["mean"]
        planes /= arrays["std"]
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(planes))
            return [np.array(extractor.extract(name)[1]).ravel() for name in outputs]

    def run(pixels: np.ndarray) -> np.ndarray:
        pieces = [np.stack(piece) for piece in zip(*map(one, pixels), strict=True)]
        for layer in range(2 if "weight0" in arrays else 0):
            dense = (arrays[f"weight{layer}"] @ pieces[-1].T).T
            pieces[-1] = np.maximum(dense + arrays[f"bias{layer}"], 0)
        return np.hstack(pieces)

    return run


def on_torch(file: Path, encoder: Encoder, threads: int, device: str) -> Runtime:
    import torch

    from lesion_core.encoders.networks import EncoderModule

    on_gpu = device == "cuda"
    low = encoder.precision == "bfloat16"
    if on_gpu and low and not has_bfloat16(device):
        raise LesionError("This GPU has no bfloat16. Use --precision float32.")
    # TF32, cuDNN's default, would differ from the CPU's float32 in the third digit.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_num_threads(threads)
    module: Any = EncoderModule(encoder, file).to(device)
    module.to(memory_format=torch.channels_last if low or not on_gpu else torch.contiguous_format)
    batch = sys.maxsize if on_gpu else 4

    def run(pixels: np.ndarray) -> np.ndarray:
        nonlocal batch
        while True:
            try:
                with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=low):
                    chunks = torch.from_numpy(pixels).split(min(batch, len(pixels)))
                    return torch.cat([module(chunk.to(device)) for chunk in chunks]).cpu().numpy()
            except torch.OutOfMemoryError:  # halve the batch until it fits in the GPU's memory
                if (batch := min(batch, len(pixels)) // 2) == 0:
                    raise

    return run


CONVERTED = {"openvino": on_openvino, "ncnn": on_ncnn}
