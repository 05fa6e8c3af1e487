"""Convert an encoder for the CPU runtime that is fastest for it, and check it against torch.

This runs in a separate process, so that workers import neither torch nor the converters.
"""

import json
import math
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import timm
import torch

from lesion_core.encoders import runtimes
from lesion_core.encoders.networks import EncoderModule
from lesion_core.encoders.spec import Encoder
from lesion_core.errors import LesionError
from lesion_core.imaging.synthetic import KINDS, draw
from lesion_core.machine.processes import exit_with_parent

TOLERANCE = 1e-4
_WEIGHTS_PER_PIXEL = 1500


class Conversion(TypedDict):
    runtime: str
    error: NotRequired[float]  # relative to torch
    refusals: NotRequired[list[str]]  # why each runtime failed, if torch has to run it


def convert(encoder: Encoder, file: Path, folder: Path) -> Conversion:
    """Write the converted network to `folder`, and return which runtime reads it."""
    module = EncoderModule(encoder, file)
    pixels = _samples(encoder, 2)
    try:
        expected = module(torch.from_numpy(pixels)).numpy()
    except (RuntimeError, AssertionError) as error:
        raise LesionError(
            f"{encoder.weights.architecture} cannot take images of {encoder.size} ({error}). "
            "Set another `size` for it in the recipe."
        ) from error
    exact = encoder.precision == "float32"
    # Winograd convolution, which ncnn has and OpenVINO lacks, speeds up networks of 3x3 layers.
    winograd = exact and isinstance(module.pooled.network, timm.models.vgg.VGG)
    refusals = []
    for name in ("ncnn", "openvino") if winograd else ("openvino",):
        try:
            (_to_ncnn if name == "ncnn" else _to_openvino)(module, encoder, folder)
            found = runtimes.CONVERTED[name](folder, encoder, 1)(pixels)
            error_size = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
            if error_size < (TOLERANCE if exact else 1):
                return {"runtime": name, "error": error_size}
            refusals.append(f"{name}: relative error {error_size:.1e}")
        except LesionError:
            raise
        except Exception as error:  # a converter may fail in any way on a network it cannot read
            if isinstance(error, OSError) and error.errno:
                raise
            refusals.append(f"{name}: {str(error)[:300]}")
        for leftover in folder.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    if not exact:
        raise LesionError(
            f"{encoder.weights.architecture} cannot run in {encoder.precision} here "
            f"({refusals[0]}). Use --precision float32."
        )
    return {"runtime": "torch", "refusals": refusals}


def _samples(encoder: Encoder, count: int) -> np.ndarray:
    """Draw synthetic lesions, so that a converted network never depends on anyone's images."""
    return np.stack([draw(seed % len(KINDS), seed, shape=encoder.size)[0] for seed in range(count)])


def _to_openvino(module: EncoderModule, encoder: Encoder, folder: Path) -> None:
    import openvino

    # Batch a large network: reading its weights takes longer than running one small image.
    weights = sum(parameter.numel() for parameter in module.parameters())
    batch = 4 if weights > _WEIGHTS_PER_PIXEL * math.prod(encoder.size) else 1
    example = torch.from_numpy(_samples(encoder, batch))
    model = openvino.convert_model(module, example_input=example, input=list(example.shape))
    if encoder.precision == "int8":
        from lesion_core.encoders.quantise import quantise

        model = quantise(model, _samples(encoder, 48))
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _to_ncnn(module: EncoderModule, encoder: Encoder, folder: Path) -> None:
    """Convert VGG's convolutions to ncnn, and save its dense layers as plain matrices."""
    import pnnx

    pooled = module.pooled
    arrays = {"mean": module.normalise.mean[0], "std": module.normalise.std[0]}
    if not pooled.flatten:
        if encoder.size != (224, 224):
            raise NotImplementedError("the dense layers are plain matrices at 224x224 only")
        # These run on whole batches. ncnn would read their 480 MB again for each image.
        for i, layer in enumerate((pooled.network.pre_logits.fc1, pooled.network.pre_logits.fc2)):
            arrays |= {f"weight{i}": layer.weight.flatten(1), f"bias{i}": layer.bias}
    for name, tensor in arrays.items():
        np.save(folder / f"{name}.npy", tensor.numpy())
    shape = (1, 3, *encoder.size)
    dense, pooled.network.pre_logits = pooled.network.pre_logits, torch.nn.Identity()
    pooled.stop_at_map = True
    try:
        torch.jit.trace(pooled, torch.zeros(shape), check_trace=False).save(folder / "model.pt")
    finally:
        pooled.network.pre_logits, pooled.stop_at_map = dense, pooled.flatten
    shape_text = json.dumps(shape, separators=(",", ":"))
    command = [pnnx.EXEC_PATH, "model.pt", f"inputshape={shape_text}", "fp16=0"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    for made in folder.glob("model*"):
        if not made.name.startswith("model.ncnn."):
            made.unlink()


def main(encoder_json: str, file: str, folder: str) -> None:
    exit_with_parent()
    warnings.simplefilter("ignore")
    encoder = Encoder.model_validate_json(encoder_json)
    try:
        record = convert(encoder, Path(file), Path(folder))
    except (LesionError, OSError) as error:
        sys.exit(" ".join(str(error).split()))
    Path(folder, runtimes.RECORD).write_text(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])
