"""Synthetic collections, a stand-in network, and the command, for tests."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import simplejpeg

from lesion_core.extraction.shard import run_shard
from lesion_core.imaging.synthetic import KINDS, draw
from lesion_core.pipeline.outcome import Tally, finish
from lesion_core.pipeline.plan import begin, make_plan
from lesion_core.pipeline.request import Request
from lesion_core.store.workspace import Workspace
from lesion_core.use.export import Features

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared has no real images")
LESION = [sys.executable, "-c", "from lesionflow.cli.main import main; main()"]

RECIPE = """
[defaults]
encoder = "{weights}"
size = 64
pooling = "blocks"
reduce = {{ method = "pca", size = 16 }}

[features]
whole = {{}}
lesion = {{ view = "masked", enhanced = true }}

[[systems]]
classifier = "logistic"
"""


def write_stand_in(folder):
    """A tiny timm network with random weights. It stands in for a pretrained one."""
    import timm
    import torch

    from lesion_core.encoders.networks import to_bytes

    torch.manual_seed(0)
    network = timm.create_model("test_efficientnet", num_classes=0)
    for _ in range(30):  # give the normalisations sensible statistics
        network(torch.randn(8, 3, 64, 64))
    path = folder / "test_efficientnet.safetensors"
    path.write_bytes(to_bytes(network.state_dict()))
    return path


def jpeg(number, view=0, quality=90):
    """Each kind is tinted, so that even the stand-in network can tell them apart."""
    image = draw(number % 3, number, view=view, shape=(96, 128))[0]
    image[..., number % 3] //= 2
    return simplejpeg.encode_jpeg(image, quality)


def write_images(folder, numbers, views=1):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        for view in range(views):
            (folder / f"img{number:03d}_{view}.jpg").write_bytes(jpeg(number, view=view))
    return folder


def write_labels(path, numbers, views=1, label=lambda number: KINDS[number % 3]):
    rows = [f"img{n:03d}_{v},{label(n)},lesion{n}" for n in numbers for v in range(views)]
    path.write_text("\n".join(["image,label,lesion_id", *rows]))
    return path


def lesion(*arguments, ok=True, **options):
    """Run the command. No outcome may show a traceback."""
    command = [*LESION, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done


def as_json(*arguments, **options):
    return json.loads(lesion(*arguments, "--json", **options).stdout)


def request_for(*images, goal="extract", recipe=None, **options):
    return Request.of(goal, images, recipe=recipe and str(recipe), **options)


def plan_for(workspace, *images, **options):
    return make_plan(Workspace(workspace, create=True), request_for(*images, **options))


def extract_here(workspace, *images, largest=8, **options):
    """The plan and its shards in this process, where Prefect and Dask are not under test."""
    plan, tally = begin(Workspace(workspace, create=True), request_for(*images, **options)), Tally()
    set_aside = dict(plan.snapshot.set_aside)
    for result in map(run_shard, plan.extraction.shards(1, largest)):
        tally.add(result)
        set_aside |= result.set_aside
    return finish(replace(plan.snapshot, set_aside=set_aside), plan.request.goal, {}, tally)


def assert_same_features(workspace, other):
    ours, theirs = Features(workspace), Features(other)
    orders = [np.argsort(own.rows["image"].to_numpy(), kind="stable") for own in (ours, theirs)]
    assert sorted(ours.rows["image"]) == sorted(theirs.rows["image"])
    np.testing.assert_allclose(ours.numpy()[orders[0]], theirs.numpy()[orders[1]], atol=1e-4)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.unlink()  # it may be linked to another file
    path.write_bytes(data)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def start(*arguments, mark, **options):
    """Start the command in a session of its own. `marked(mark)` finds all its processes."""
    environment = options.pop("env", os.environ) | {"LESION_TEST_MARK": str(mark)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    command = [*LESION, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def marked(mark):
    found = psutil.process_iter(["environ", "status", "cmdline"])
    return [
        process
        for process in found
        if (process.info["environ"] or {}).get("LESION_TEST_MARK") == str(mark)
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def workers(mark):
    return [
        process for process in marked(mark) if "spawn_main" in " ".join(process.info["cmdline"])
    ]


def parts(workspace):
    return sorted(Path(workspace).glob("results/features-*/rows/*.parquet"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
