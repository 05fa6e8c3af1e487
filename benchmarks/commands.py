"""The commands as whole processes, on a large collection.

python benchmarks/commands.py IMAGES LABELS [increments] [overhead] [workers] [predict] [recipes]
    [interfaces] [whole]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import LESION, PAPER_VIEW, THREE, lesion, linked, measure, pictures, report

from lesion_core.extraction.shard import ON_IMAGES

PLAIN_PREDICT = """
import sys, timm, torch
from PIL import Image
image = Image.open(sys.argv[1]).convert("RGB")
for name, size in (("convnext_tiny.fb_in22k", 224), ("vit_small_patch14_dinov2.lvd142m", 168)):
    options = {"img_size": size} if "vit" in name else {}
    network = timm.create_model(name, pretrained=True, num_classes=8, **options).eval()
    with torch.inference_mode():
        print(network(timm.data.create_transform(size)(image)[None]).softmax(1))
"""
FROM_PYTHON = """
import sys, lesion_flows
lesion_flows.extract(sys.argv[1], workspace=sys.argv[2], recipe="fast")
"""
ONE_EPOCH = "--set=training.max_epochs=1"
WHOLE = {
    "demo": [],
    "fast": [],
    "default": [],
    "best": [ONE_EPOCH],
    "two-step-2024": [ONE_EPOCH, "--set=balance.max_rows=100"],
    "fusion-2024": [
        ONE_EPOCH,
        "--set=balance.max_factor=1",
        "--swap=mobilenet-v1=mobilenet-v2",
        "--swap=vgg19=vgg16",
    ],
}


def median(*command: Any) -> float:
    return statistics.median(measure(*command, watch=False).seconds for _ in range(5))


def increments(files: list[Path], labels: str, top: Path) -> None:
    images, new = linked(files[:-100], top / "images"), linked(files[-100:], top / "new")
    options = ["--encoder=mobilenet-v2", "-w"]
    lesion("extract", linked(files[:1], top / "one"), *options, top / "converting")
    full = lesion("run", images, "--labels", labels, *options, workspace := top / "w")
    idle = median(LESION, "run", "-w", workspace)
    print(
        f"run, MobileNetV2, {len(files) - 100:,} images: {full.seconds:.1f} s",
        full.result["seconds"],
    )
    print(f"run, nothing new: {idle:.2f} s, {idle / full.seconds:.1%} of that")
    added = lesion("extract", new, "-w", workspace).seconds
    alone = lesion("extract", new, *options, top / "empty").seconds
    print(
        f"100 new images: {added:.1f} s, and {alone:.1f} s in an empty workspace: {added / alone:.2f}x"
    )
    print(f"import prefect: {median(sys.executable, '-c', 'import prefect'):.2f} s")
    print(f"--help: {median(LESION, '--help'):.2f} s")
    print(f"status: {median(LESION, 'status', '-w', workspace):.2f} s")
    for command in (
        ["train"],
        ["export", "-o", top / "f.parquet"],
        ["export", "-o", top / "f.zarr"],
        ["predict", images, "-o", top / "p.csv"],
        ["evaluate", images, "--labels", labels],
        ["segment", new, "-o", top / "masks"],
        ["verify"],
        ["gc"],
        ["forget", files[0].stem],
    ):
        print(f"{command[0]}: {lesion(*command, '-w', workspace).seconds:.1f} s")


def overhead(files: list[Path], labels: str, top: Path) -> None:
    """All processor time that is not spent on images: imports and hashing are counted in too."""
    lesion(
        "extract", linked(files[:1], top / "one"), "--encoder=densenet121", "-w", top / "converting"
    )
    run = lesion("extract", files[0].parent, "--encoder=densenet121", "-w", top / "w")
    other = run.cpu - run.result["seconds"]["workers"][ON_IMAGES]
    print(f"DenseNet121: {other:.1f} of {run.cpu:.1f} CPU seconds, {other / run.cpu:.1%}")


def workers(files: list[Path], labels: str, top: Path) -> None:
    images, runs = linked(files[:2000], top / "images"), []
    for count in (1, 2):
        runs.append(
            lesion(
                "extract", images, "-w", top / str(count), *PAPER_VIEW, *THREE, f"--workers={count}"
            )
        )
    stages = [run.result["seconds"]["stages"]["Extract"] for run in runs]
    for name, (one, two) in (("whole process", [run.seconds for run in runs]), ("stage", stages)):
        print(f"1 and 2 workers, {name}: {one:.1f} s and {two:.1f} s, {one / two:.2f}x")


def predict(files: list[Path], labels: str, top: Path) -> None:
    lesion("run", linked(files[:200], top / "images"), "--labels", labels, "-w", top / "w")
    ours = median(LESION, "predict", files[-1], "-w", top / "w", "-o", top / "p.csv")
    theirs = median(sys.executable, "-c", PLAIN_PREDICT, files[-1])
    print(f"predict, one image: {ours:.2f} s; timm {theirs:.2f} s: {theirs / ours:.2f}x")


def recipes(files: list[Path], labels: str, top: Path) -> None:
    images = linked(files[:1000], top / "images")
    named = {name: [f"--recipe={name}"] for name in ("fast", "default")} | {
        "three": PAPER_VIEW + THREE
    }
    for name, options in named.items():
        spent = lesion("extract", images, "-w", top / name, *options).result["seconds"]["workers"]
        print(f"{name}: {spent[ON_IMAGES] - spent['load']:.1f} CPU ms an image")


def interfaces(files: list[Path], labels: str, top: Path) -> None:
    """The `fast` recipe's extraction, through each way in."""
    for count in (10, 1000):
        images = linked(files[-count:], top / f"images{count}")
        times = {
            "command": lesion("extract", images, "--recipe=fast", "-w", top / f"c{count}").seconds,
            "Python": measure(sys.executable, "-c", FROM_PYTHON, images, top / f"p{count}").seconds,
            "scheduled": scheduled(images, top / f"s{count}"),
        }
        print(f"{count} images:", {name: round(seconds, 1) for name, seconds in times.items()})


def scheduled(images: Path, workspace: Path) -> float:
    """The first run of `lesion serve`, from when its server is up."""
    command = [LESION, "serve", images, "-w", workspace, "--recipe=fast", "--every=1d", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        next(line for line in server.stderr if "Serving" in line)
        start = time.perf_counter()
        next(line for line in server.stderr if " reused" in line)
        seconds = time.perf_counter() - start
        server.terminate()
        server.communicate()
    return seconds


def whole(files: list[Path], labels: str, top: Path) -> None:
    """Every recipe from 100 images to its report, with one epoch for any network that it learns."""
    images = linked(files[:: len(files) // 100][:100], top / "images")
    for name, options in WHOLE.items():
        report(
            name, "run", images, "--labels", labels, "-w", top / name, "--recipe", name, *options
        )


if __name__ == "__main__":
    every = increments, overhead, workers, predict, recipes, interfaces, whole
    parts = {part.__name__: part for part in every}
    for name in sys.argv[3:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](pictures(Path(sys.argv[1])), sys.argv[2], Path(scratch))
