"""Running whole processes, and measuring their time and memory."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

LESION = str(Path(sys.executable).with_name("lesion"))
THREE = ["--encoder=densenet121", "--encoder=mobilenet-v2", "--encoder=vgg16"]
# As the fusion paper extracts: every network sees the enhanced, segmented lesion.
PAPER_VIEW = ["--recipe=fusion-2024"]


class Measured(NamedTuple):
    seconds: float
    cpu: float
    largest: float  # GB resident in any one process
    total: float  # GB in all processes together, shared pages counted in each
    result: Any


def measure(*command: Any, watch: bool = True) -> Measured:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    largest = total = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=log)
        while watch and process.poll() is None:
            with suppress(psutil.Error):
                top = psutil.Process(process.pid)
                sizes = [own.memory_info().rss for own in (top, *top.children(True))]
                largest, total = max(largest, *sizes), max(total, sum(sizes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        failed = process.wait()
        seconds = time.perf_counter() - start
        out.seek(0)
        log.seek(0)
        if failed:
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
        text = out.read()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    result = json.loads(text) if text.startswith("{") else text
    return Measured(seconds, cpu, largest / 1e9, total / 1e9, result)


def lesion(*arguments: Any, watch: bool = True) -> Measured:
    return measure(LESION, *arguments, "--json", watch=watch)


def report(name: str, *arguments: Any) -> None:
    run = lesion(*arguments)
    stages = {stage: round(s) for stage, s in run.result["seconds"]["stages"].items()}
    memory = f"{run.largest:.2f} GB in one process and {run.total:.1f} in all"
    print(
        f"{name}: {run.seconds:.1f} s, {memory}, {run.result['computed']} computed",
        stages,
        flush=True,
    )


def pictures(folder: Path) -> list[Path]:
    return sorted(folder.resolve().glob("*.jpg"))


def linked(files: list[Path], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        os.symlink(file, folder / file.name)
    return folder
