"""Load each encoder once per process, converting it once per machine."""

import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from lesion_core.encoders import runtimes
from lesion_core.encoders.cache import read_record, sha256_of, write_record
from lesion_core.encoders.processor import require_arithmetic
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import locate
from lesion_core.errors import LesionError
from lesion_core.machine.folders import cache_folder
from lesion_core.machine.gpus import device, gpus
from lesion_core.store.keys import key_of

log = logging.getLogger(__name__)
_loaded: dict[tuple[str, int], runtimes.Runtime] = {}
_lock = threading.Lock()


def load(
    encoders: Iterable[Encoder], search_paths: Sequence[str], threads: int
) -> dict[str, runtimes.Runtime]:
    """Return a runtime for each encoder, by key. `search_paths` are folders of weights."""
    wanted = {encoder.key: encoder for encoder in encoders}
    with _lock, ThreadPoolExecutor(1) as pool:
        # Each conversion's checksums are verified while the network before it is compiled.
        missing = [key for key in wanted if (key, threads) not in _loaded]
        intact = pool.map(lambda key: _is_intact(wanted[key]), missing)
        # A long-lived worker must not collect the networks of every recipe it has seen.
        for stale in [other for other in _loaded if missing and other[0] not in wanted]:
            del _loaded[stale]
        for key, verified in zip(missing, intact, strict=True):
            _loaded[key, threads] = _load(wanted[key], search_paths, threads, verified)
        return {key: _loaded[key, threads] for key in wanted}


def runs_on_gpu(encoder: Encoder) -> bool:
    return encoder.precision != "int8" and device() == "cuda"


def require_precision(precision: str) -> None:
    """Raise a `LesionError` if the packages for this precision are not installed."""
    if precision == "int8" and not find_spec("nncf"):
        raise LesionError(
            "--precision int8 needs the `int8` extra: pip install nncf. Or use --precision float32."
        )
    if precision == "int8" and not find_spec("openvino"):
        raise LesionError("--precision int8 needs OpenVINO on x86-64. Use --precision float32.")


def require_processor(precision: str) -> None:
    """Raise a `LesionError` if this machine cannot compute features in this precision."""
    on_cpu = precision == "int8" or (precision == "bfloat16" and not gpus())
    if on_cpu and find_spec("openvino"):
        require_arithmetic(precision)


def require_weights(encoders: Iterable[Encoder], search_paths: Sequence[str]) -> None:
    """Raise a `LesionError` if an encoder's weights do not cover its whole network."""
    # The first call on a machine prepares the encoders. Later calls read one small file for each.
    for encoder in encoders:
        memo = cache_folder("checked") / f"{encoder.key}.json"
        if read_record(memo, encoder.key) is None:
            if runs_on_gpu(encoder):
                from lesion_core.encoders.networks import EncoderModule

                EncoderModule(encoder, locate(encoder.weights, search_paths))
            else:
                converted(encoder, search_paths)
            write_record(memo, encoder.key, {})


def converted(encoder: Encoder, search_paths: Sequence[str] = ()) -> Path:
    """Return the verified folder with the encoder's CPU conversion, converting it if needed."""
    folder = _folder_of(encoder)
    if not _is_intact(encoder):
        with FileLock(f"{folder}.lock"):
            if not _is_intact(encoder):
                require_precision(encoder.precision)
                require_processor(encoder.precision)
                _convert(encoder, locate(encoder.weights, search_paths), folder)
    return folder


def _checksums(folder: Path) -> dict[str, str]:
    return {path.name: sha256_of(path) for path in folder.iterdir() if path.name != runtimes.RECORD}


def _folder_of(encoder: Encoder) -> Path:
    versions = metadata.version("openvino") if find_spec("openvino") else None
    return cache_folder("converted") / key_of(encoder.key, versions, platform.machine())


def _is_intact(encoder: Encoder) -> bool:
    folder = _folder_of(encoder)
    record = read_record(folder / runtimes.RECORD, encoder.key)
    try:
        return record is not None and record["files"] == _checksums(folder)
    except OSError:  # unreadable, or another process is replacing it
        return False


def _convert(encoder: Encoder, file: Path, folder: Path) -> None:
    when = "again, as the cached copy is damaged or has no checksums" if folder.exists() else "once"
    log.info("Preparing %s for this processor, %s.", encoder.weights.architecture, when)
    aside = folder.with_suffix(".tmp")
    for leftover in (aside, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    aside.mkdir()
    arguments = [encoder.model_dump_json(), str(file), str(aside)]
    command = [sys.executable, "-P", "-m", "lesion_core.encoders.convert", *arguments]
    reader, writer = os.pipe()
    with open(reader, "rb") as lifeline, open(writer, "wb"):
        done = subprocess.run(command, stdin=lifeline, capture_output=True, text=True)
    if done.returncode:
        shutil.rmtree(aside, ignore_errors=True)
        cause = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise LesionError(f"Cannot prepare {encoder.weights.architecture}: {cause}")
    record = json.loads((aside / runtimes.RECORD).read_text())
    write_record(aside / runtimes.RECORD, encoder.key, record | {"files": _checksums(aside)})
    aside.rename(folder)


def _load(
    encoder: Encoder, search_paths: Sequence[str], threads: int, verified: bool
) -> runtimes.Runtime:
    kind = "cuda" if runs_on_gpu(encoder) else "cpu"
    if kind == "cpu":
        folder = _folder_of(encoder) if verified else converted(encoder, search_paths)
        name = json.loads((folder / runtimes.RECORD).read_text())["runtime"]
        if name != "torch":
            return runtimes.CONVERTED[name](folder, encoder, threads)
    return runtimes.on_torch(locate(encoder.weights, search_paths), encoder, threads, kind)
