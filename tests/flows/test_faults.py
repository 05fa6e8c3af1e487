import json
import os
import resource
import signal

import pytest
from helpers import (
    as_json,
    assert_same_features,
    extract_here,
    jpeg,
    lesion,
    marked,
    parts,
    start,
    wait_for,
    workers,
    write_images,
)

from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify

COUNT = 400

POISON = """
import os, sys
def die_on_poison(event, arguments):
    in_worker = "--multiprocessing-fork" in sys.orig_argv
    if in_worker and event == "open" and str(arguments[0]).endswith("poison.jpg"):
        os.kill(os.getpid(), 9)
sys.addaudithook(die_on_poison)
"""


@pytest.fixture(scope="module")
def collection(tmp_path_factory, recipe):
    top = tmp_path_factory.mktemp("faults")
    images = write_images(top / "images", range(COUNT))
    extract_here(top / "fresh", images, recipe=recipe, largest=64)
    return images, top / "fresh"


@pytest.fixture
def command(collection, recipe, tmp_path):
    return ["extract", collection[0], "--recipe", recipe, "-w", tmp_path / "w", "--workers", 1]


def test_killing_the_driver_loses_no_committed_work_and_leaves_no_process(
    command, collection, tmp_path
):
    driver = start(*command, mark=tmp_path)
    wait_for(lambda: len(parts(tmp_path / "w")) >= 2)
    driver.kill()
    wait_for(lambda: not marked(tmp_path), 20)
    driver.communicate()
    committed = min(status(tmp_path / "w")["features"].values())
    assert verify(tmp_path / "w")["ok"] and committed > 0
    assert extract_here(tmp_path / "w")["computed"] == COUNT - committed
    assert_same_features(tmp_path / "w", collection[1])


def test_ctrl_c_stops_everything_quietly(command, tmp_path):
    driver = start(*command, mark=tmp_path)
    wait_for(lambda: parts(tmp_path / "w"))
    sockets = [own for process in marked(tmp_path) for own in process.net_connections()]
    assert {own.laddr.ip for own in sockets if own.status == "LISTEN"} == {"127.0.0.1"}
    os.killpg(driver.pid, signal.SIGINT)
    assert "Traceback" not in driver.communicate(timeout=60)[1]
    assert driver.returncode == 130
    wait_for(lambda: not marked(tmp_path), 2)
    assert verify(tmp_path / "w")["ok"]


def test_a_killed_worker_a_second_run_and_gc_all_at_once_change_no_result(
    command, collection, tmp_path
):
    drivers = [start(*command, "--json", mark=tmp_path) for _ in range(2)]
    wait_for(lambda: len(parts(tmp_path / "w")) >= 4)
    workers(tmp_path)[0].kill()
    assert collect_garbage(tmp_path / "w")["flow_running"]
    results = [json.loads(driver.communicate(timeout=120)[0]) for driver in drivers]
    assert sorted(result["computed"] for result in results) == [0, COUNT]
    assert [result["failed"] for result in results] == [[], []]
    assert_same_features(tmp_path / "w", collection[1])


def test_a_worker_that_is_killed_as_it_starts_is_replaced(command, tmp_path):
    driver = start(*command, "--json", mark=tmp_path)
    wait_for(lambda: workers(tmp_path))[0].kill()
    assert json.loads(driver.communicate(timeout=120)[0])["computed"] == COUNT


def test_an_image_that_kills_its_worker_is_found_and_tried_again_later(tmp_path, recipe):
    images = write_images(tmp_path / "images", range(5))
    (images / "poison.jpg").write_bytes(jpeg(99))
    (tmp_path / "sitecustomize.py").write_text(POISON)
    command = ["extract", images, "--recipe", recipe, "-w", tmp_path / "w", "--workers", 1]
    result = as_json(*command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result["computed"] == 5
    assert result["failed"] == [
        {"path": str(images / "poison.jpg"), "reason": "it kills the worker that reads it"}
    ]
    assert extract_here(tmp_path / "w")["computed"] == 1


def test_a_write_that_fails_gives_one_message_and_no_half_part(
    collection, tmp_path, recipe, prefect_server
):
    """A limit on file size stands in for a full disk: it lets small files through."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (45_000, 45_000))

    command = ["extract", collection[0], "--recipe", recipe, "-w", tmp_path / "w", "--workers", 1]
    done = lesion(*command, ok=False, preexec_fn=limit, env=os.environ | prefect_server.environment)
    assert "The disk is full" in done.stderr
    assert verify(tmp_path / "w")["ok"] and not list((tmp_path / "w").rglob("*.tmp"))
    extract_here(tmp_path / "w", largest=64)
    assert_same_features(tmp_path / "w", collection[1])
