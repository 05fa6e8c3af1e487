"""The GPUs on which torch can really run."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from functools import cache

from lesion_core.machine.limits import cores
from lesion_core.machine.processes import map_ahead

log = logging.getLogger(__name__)
_GPU_TRIAL = "import sys, lesion_core.machine.gpus as gpus; sys.exit(gpus._kernel_fault())"
_GPU_TRIAL_SECONDS = 300
_trying_gpus = threading.Lock()


@cache
def visible_gpus() -> tuple[str, ...]:
    """The visible NVIDIA devices, found without the seconds that importing torch takes."""
    if not shutil.which("nvidia-smi"):
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(name for name in visible.split(",") if name not in ("", "-1"))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return tuple(listed.stdout.split()) if listed.returncode == 0 else ()


def gpus() -> tuple[str, ...]:
    """The visible devices on which torch can run. The first call takes seconds to test them."""
    return tuple(name for name in visible_gpus() if name not in gpu_faults())


def gpu_faults() -> dict[str, str]:
    """For each visible device on which torch cannot run, a message. Each is logged once."""
    with _trying_gpus:
        return _gpu_faults()


@cache
def _gpu_faults() -> dict[str, str]:
    names = visible_gpus()
    causes = map_ahead(_try_gpu, names, min(len(names), cores()) or 1, len(names))
    found = zip(names, causes, strict=True)
    faults = {name: _unusable(name, cause) for name, cause in found if cause}
    for message in faults.values():
        log.warning("%s", message)
    return faults


def _try_gpu(name: str) -> str | None:
    """Test a GPU in a subprocess, so that this process holds neither torch nor GPU memory."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _GPU_TRIAL],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": name},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_GPU_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "it does not answer"
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"


def _kernel_fault() -> str | None:
    import torch

    # torch reports a device as available even when it has no kernels for it, so run some.
    try:
        ones = torch.ones(1, 3, 8, 8, device="cuda")
        (torch.nn.functional.conv2d(ones, ones) @ ones[..., :1, :]).sum().item()
    except (AssertionError, RuntimeError) as error:  # a CPU build raises the first
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _unusable(name: str, cause: str) -> str:
    return (
        f"torch cannot use GPU {name} ({cause.rstrip('.')}), so the work runs without it. Install "
        "a CUDA build of torch that suits the GPU and its driver, or hide it with "
        "CUDA_VISIBLE_DEVICES."
    )


def has_bfloat16(kind: str) -> bool:
    """Whether "cuda" or "cpu" has native bfloat16. Emulation is slower than float32."""
    import torch

    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@cache
def device_fault() -> str | None:
    """A message, if this process has a GPU on which torch cannot run. It is logged once."""
    if not visible_gpus() or not (cause := _kernel_fault()):
        return None
    log.warning("%s", message := _unusable(visible_gpus()[0], cause))
    return message


def device() -> str:
    """Where torch would run here: "cuda" or "cpu"."""
    return "cuda" if visible_gpus() and not device_fault() else "cpu"
