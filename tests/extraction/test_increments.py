import os
import shutil
import zipfile

import pytest
from helpers import (
    assert_same_features,
    extract_here,
    jpeg,
    plan_for,
    request_for,
    snapshot,
    write_images,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion_core.catalog import sources
from lesion_core.errors import LesionError
from lesion_core.extraction.plan import Item, shards
from lesion_core.extraction.shard import run_shard
from lesion_core.pipeline.plan import begin
from lesion_core.pipeline.request import Request
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.store.workspace import Workspace
from lesion_core.use.export import Features
from lesion_flows.update import dry_run

ACTIONS = ["add", "copy", "rename", "touch", "delete", "overwrite", "half", "gc", "move"]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99)), min_size=3, max_size=9))
def test_any_history_computes_only_new_content_and_ends_as_a_fresh_run(
    tmp_path_factory, recipe, history
):
    top = tmp_path_factory.mktemp("history")
    images, workspace = write_images(top / "images", range(4)), top / "workspace"
    extract_here(workspace, images, recipe=recipe)
    for step, (action, number) in enumerate(history):
        files = sorted(images.rglob("*.jpg"))
        file, new, named = (
            files[number % len(files)],
            images / f"sub{step % 2}" / f"n{step}.jpg",
            [],
        )
        new.parent.mkdir(exist_ok=True)
        match action:
            case "add":
                new.write_bytes(jpeg(100 + step))
            case "copy":
                shutil.copy(file, new)
            case "rename":
                file.rename(new)
            case "touch":
                os.utime(file, (number, number))
            case "delete" if len(files) > 1:
                file.unlink()
            case "overwrite":
                file.write_bytes(jpeg(100 + step))
            case "half":
                new.write_bytes(jpeg(100 + step)[:900])
                assert [own["path"] for own in extract_here(workspace)["failed"]] == [str(new)]
                new.write_bytes(jpeg(100 + step))
            case "gc":
                collect_garbage(workspace)
            case "move":
                named = [images := images.rename(top / f"images{step}")]
                workspace = workspace.rename(top / f"workspace{step}")
        result = extract_here(workspace, *named)
        assert result["computed"] == (action in ("add", "overwrite", "half"))
        assert result["failed"] == []
    extract_here(top / "fresh", images, recipe=recipe, largest=3)
    assert_same_features(workspace, top / "fresh")


@given(st.lists(st.integers(1, 70), max_size=300), st.integers(1, 64))
def test_shards_hold_every_item_once(counts, workers):
    items = [Item(at, tuple(("key", view) for view in range(n))) for at, n in enumerate(counts)]
    assert [item for shard in shards(items, workers) for item in shard] == items


@pytest.fixture
def extracted(tmp_path, recipe):
    images = write_images(tmp_path / "images", range(6))
    extract_here(tmp_path / "w", images, recipe=recipe)
    return images, tmp_path / "w"


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_a_missing_source_is_an_error_not_a_deletion(extracted, mount_point_stays):
    images, workspace = extracted
    away = images.rename(images.with_name("away"))
    if mount_point_stays:
        images.mkdir()
    with pytest.raises(LesionError, match="missing or empty"):
        extract_here(workspace, write_images(images.with_name("other"), [50]))
    collect_garbage(workspace)
    assert len(Features(workspace).rows) == 6
    away.rename(images)
    assert extract_here(workspace)["reused"] == 6


def test_sources_accumulate_and_a_zip_of_the_same_images_computes_nothing(extracted, tmp_path):
    images, workspace = extracted
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        for file in images.iterdir():
            archive.write(file, f"Ünï/画像/{file.name}")
        archive.writestr("Ünï/new [1].JPG", jpeg(77))
        for name in ("__MACOSX/._a.jpg", "LICENSE.txt", "a_superpixels.png", "a_segmentation.png"):
            archive.writestr(name, "x")
    result = extract_here(workspace, tmp_path / "download.zip")
    assert (result["images"], result["computed"], result["failed"]) == (13, 1, [])
    assert result["skipped"] == {"hidden": 1, "not an image": 1, "superpixel map": 1, "mask": 1}


def test_a_replacement_with_the_same_size_and_time_is_noticed(extracted):
    images, workspace = extracted
    file = images / "img000_0.jpg"
    file.write_bytes(jpeg(0).ljust(20_000, b"\0"))
    extract_here(workspace)
    before = file.stat()
    file.write_bytes(jpeg(88).ljust(20_000, b"\0"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert extract_here(workspace)["computed"] == 1


def test_a_file_that_changes_after_planning_is_taken_up_by_the_next_run(extracted):
    images, workspace = extracted
    (images / "new.jpg").write_bytes(jpeg(60))
    (shard,) = plan_for(workspace).extraction.shards(1, 8)
    (images / "new.jpg").write_bytes(jpeg(61))
    assert list(run_shard(shard).set_aside.values()) == ["it changed while it was read"]
    assert extract_here(workspace)["computed"] == 1


def test_bad_files_are_set_aside_with_their_cause_and_not_read_again(extracted):
    images, workspace = extracted
    (images / "empty.png").touch()
    (images / "text.jpg").write_text("not a picture")
    (images / "link.jpg").symlink_to("nowhere")
    with open(images / "huge.tif", "wb") as file:
        file.truncate(sources.MAX_BYTES + 1)
    failed = {
        os.path.basename(own["path"]): own["reason"] for own in extract_here(workspace)["failed"]
    }
    assert len(set(failed.values())) == len(failed) == 4
    assert "empty" in failed["empty.png"] and "limit" in failed["huge.tif"]
    assert plan_for(workspace).extraction.items == []


def test_another_encoder_reuses_the_outlines_and_a_dry_run_says_so(extracted):
    _, workspace = extracted
    begun = begin(Workspace(workspace), request_for(settings={"features.crop": {"view": "crop"}}))
    assert list(begun.extraction.needs()) == [begun.snapshot.specs.columns()["crop"]]
    before = snapshot(workspace)
    plan = dry_run(workspace, Request("extract"))
    assert (plan["to_compute"], plan["reasons"]) == (6, {"a new encoder or setting": 6})
    assert snapshot(workspace) == before
    assert all("segment" not in run_shard(own).seconds for own in begun.extraction.shards(1, 8))


def test_keys_follow_what_shapes_a_result_and_nothing_else(extracted):
    def keys(**settings):
        return plan_for(extracted[1], settings=settings).snapshot.specs.columns()

    usual = keys()
    assert (
        keys(**{"classifiers.logistic.c": 9, "split.seed": 1, "defaults.reduce.size": 3}) == usual
    )
    for setting in ({"segmentation.mu": 0.3}, {"imaging.clip_limit": 3.0}):
        assert [keys(**setting)[name] == usual[name] for name in usual] == [True, False]
    for setting in ({"precision": "int8"}, {"defaults.size": 96}):
        assert not set(keys(**setting).values()) & set(usual.values())
