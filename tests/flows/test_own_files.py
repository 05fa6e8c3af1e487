"""Lesionflow changes only files that it wrote."""

import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import (
    KINDS,
    as_json,
    extract_here,
    jpeg,
    lesion,
    parts,
    snapshot,
    write_images,
    write_labels,
)
from PIL import Image

from lesion_core.errors import LesionError
from lesion_core.pipeline.upkeep.forget import forget
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.store.layout import is_own_file
from lesion_core.use.export import Features
from lesion_core.use.model import Model
from lesion_core.use.outputs import UNLABELLED, is_predictions
from lesion_core.use.prediction import predict
from lesion_core.use.segmentation import segment


def test_predict_replaces_its_own_files_and_no_others(trained, tmp_path):
    image, table = trained.images / "img061_0.jpg", tmp_path / "p.csv"
    command = ["predict", image, "-w", trained.workspace, "-o"]
    (card,) = trained.workspace.glob("models/*/model.json")
    before = snapshot(trained.workspace.parent)
    for own in (trained.labels, image, trained.images / "img000_0.jpg", card):
        assert "among the inputs" in lesion(*command, own, "--overwrite", ok=False).stderr
    assert snapshot(trained.workspace.parent) == before
    (page := tmp_path / "p.html").write_text("mine")
    assert "--overwrite" in lesion(*command, table, "--report", ok=False).stderr
    assert page.read_text() == "mine" and not table.exists()
    lesion(*command, table, "--report", "--overwrite")
    lesion(*command, table, "--report")
    pd.read_csv(table).assign(note="call back").to_csv(table, index=False)
    assert "--overwrite" in lesion(*command, table, ok=False).stderr


def test_tables_of_predictions_are_told_from_edited_ones_and_from_ground_truth(trained, run):
    write_labels(trained.labels, range(60), 2, lambda number: ["NV", "BCC", "MEL"][number % 3])
    run(workspace=trained.workspace)
    predictions = predict(trained.images, trained.workspace)
    table, isic = predictions.csv(), predictions.csv(isic=True)
    assert is_predictions(table) and is_predictions(isic)
    truth = isic.split(b"\r\n")[0] + b"\r\nISIC_1,1.0" + b",0.0" * 8 + b"\r\n"
    edited = table + b"checked by me\r\n", table.replace(b"false", b"FALSE"), table[:-2]
    edited += (table.replace(b",NV,0", b",biopsy showed MEL,0"),)
    assert not any(map(is_predictions, [truth, *edited, b"", trained.labels.read_bytes()]))


def test_segment_leaves_experts_masks_and_corrected_ones_alone(tmp_path):
    images, out = write_images(tmp_path / "images", range(3)), tmp_path / "masks"
    out.mkdir()
    Image.new("L", (128, 96), 255).save(mask := out / "img002_0_segmentation.png")
    before = snapshot(out)
    assert "--overwrite" in lesion("segment", images, "-o", out, ok=False).stderr
    assert snapshot(out) == before
    lesion("segment", images, "-o", out, "--overwrite")
    (images / "img002_0.jpg").write_bytes(jpeg(50))
    assert segment(images, out, roi=True)["images"] == 3
    pixels = np.array(Image.open(mask))
    Image.fromarray(pixels).save(mask)  # the same pixels without our mark, as a release wrote them
    assert segment(images, out)["images"] == 3
    Image.fromarray(255 - pixels).save(mask)
    with pytest.raises(LesionError, match="not as Lesionflow wrote it"):
        segment(images, out)


def test_segment_adds_nothing_to_a_workspaces_masks(trained, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    extract_here(trained.workspace, masks=[masks])
    with pytest.raises(LesionError, match="among the inputs"):
        segment(trained.images, masks, trained.workspace, overwrite=True)
    assert not snapshot(masks)


def test_lesion_regions_in_a_source_are_not_taken_for_images(tmp_path, recipe):
    images = write_images(tmp_path / "images/nevus", range(2)).parent
    for _ in range(2):
        assert segment(images, images, roi=True)["images"] == 2
    result = extract_here(tmp_path / "w", images, recipe=recipe)
    assert (result["images"], result["skipped"]) == (2, {"mask": 2, "lesion region": 2})
    with pytest.raises(LesionError, match="among the inputs"):
        segment(images / "roi", images, roi=True)
    for mask in images.glob("*_segmentation.png"):
        mask.unlink()
    assert extract_here(tmp_path / "w")["skipped"] == {"lesion region": 2}


def test_export_replaces_only_an_export_that_nobody_has_added_to(trained, tmp_path):
    features = Features(trained.workspace)
    features.export(table := tmp_path / "f.parquet")
    features.export(table)
    pd.read_parquet(table).to_parquet(table)
    features.export(group := tmp_path / "a::b.zarr")
    zarr.open_group(group).create_array("mine", data=np.ones((126, 2), "float32"))
    before = snapshot(tmp_path)
    for path in (table, group):
        with pytest.raises(LesionError, match="not as Lesionflow wrote it"):
            features.export(path)
    assert snapshot(tmp_path) == before
    features.export(group, overwrite=True)
    assert sorted(zarr.open_group(group)) == ["lesion", "whole"]
    assert not list(tmp_path.glob(".*"))


def test_upkeep_leaves_a_users_files_in_a_workspace_alone(trained, run):
    workspace = trained.workspace
    run(workspace=workspace, goal="schedule")
    files = [path.relative_to(workspace).as_posix() for path in snapshot(workspace)]
    assert [name for name in sorted(files) if not is_own_file(name)] == [".run.lock", UNLABELLED]
    folders = {workspace, *(path for path in workspace.rglob("*") if path.is_dir())}
    mine = [folder / name for folder in folders for name in ("mine.csv", ".mine.tmp", "my/a.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert verify(workspace)["ok"] and status(workspace)["features"]["whole"] == 126
    extract_here(workspace, settings={"features.lesion.size": 32})
    assert collect_garbage(workspace)["merged_parts"]
    assert forget(workspace, ["img000_0"])["forgotten"] == 1
    assert not (workspace / "predictions/unlabelled.csv").exists()
    run(workspace=workspace, settings={"refit": True})
    collect_garbage(workspace)
    assert all(path.read_text() == "mine" for path in mine)


@pytest.mark.parametrize("target", ["", " ", ".", "..", "/"])
def test_forget_refuses_what_would_forget_everything_by_accident(trained, monkeypatch, target):
    monkeypatch.chdir(trained.images.parent)
    extract_here(trained.workspace)
    with pytest.raises(LesionError, match="nothing was"):
        forget(trained.workspace, [target])
    assert len(Features(trained.workspace).rows) == 126


def test_an_empty_path_is_not_the_current_folder(trained):
    for arguments in (["run", ""], ["export", "-o", ""], ["restore", ""]):
        lesion(*arguments, "-w", trained.workspace, ok=False, cwd=trained.images)


def test_the_current_model_stays_whole_while_it_is_saved_again(trained, run):
    (folder,) = trained.workspace.glob("models/*")
    done, faults = threading.Event(), []

    def watch():
        while not done.wait(0.001):
            try:
                assert all((folder / name).exists() for name in Model(folder).card.weights_files)
            except (LesionError, AssertionError) as error:
                faults.append(error)

    (watcher := threading.Thread(target=watch)).start()
    try:
        run(workspace=trained.workspace, settings={"refit": True})
    finally:
        done.set()
        watcher.join()
    assert not faults and verify(trained.workspace)["ok"]


def test_what_replaces_a_file_is_on_the_disk_before_that_is_deleted(trained, monkeypatch):
    """Watches the system calls: a file counts once both it and its new name have been flushed."""
    flushed, unsafe, deleted = set(), set(), []
    fsync, replace, remove = os.fsync, os.replace, os.remove

    def flushing(descriptor):
        flushed.add(inode := os.fstat(descriptor).st_ino)
        unsafe.discard(inode)
        fsync(descriptor)

    def replacing(source, target):
        assert os.stat(source).st_ino in flushed, target
        flushed.remove(os.stat(source).st_ino)
        unsafe.add(os.stat(os.path.dirname(target)).st_ino)
        replace(source, target)

    def removing(path):
        assert not unsafe, path
        deleted.append(path)
        remove(path)

    for name, function in (("fsync", flushing), ("replace", replacing), ("remove", removing)):
        monkeypatch.setattr(os, name, function)
    collect_garbage(trained.workspace)
    forget(trained.workspace, ["img000_0"])
    assert any("/state/setup/" in path for path in deleted) and len(parts(trained.workspace)) == 2


@pytest.mark.parametrize(("umask", "group"), [(0o022, 0o040), (0o002, 0o060), (0o077, 0)])
def test_a_workspace_is_closed_to_others_and_its_group_follows_the_umask(
    tmp_path, recipe, umask, group
):
    images = write_images(tmp_path / "images", range(2))
    (workspace := tmp_path / "w").mkdir()
    workspace.chmod(0o2777)
    before = os.umask(umask)
    try:
        extract_here(workspace, images, recipe=recipe)
        Features(workspace).export(tmp_path / "f.parquet")
    finally:
        os.umask(before)
    assert stat.S_IMODE(workspace.stat().st_mode) == 0o2770
    for path in [*snapshot(workspace), tmp_path / "f.parquet"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600 | group, path


def test_a_copied_project_reads_its_own_files(trained, tmp_path):
    extract_here(trained.workspace, goal="run")
    shutil.copytree(trained.images.parent, copy := tmp_path / "copy")
    write_images(copy / "images", [70])
    write_labels(copy / "labels.csv", range(30), views=2)
    plan = as_json("run", "-w", copy / "workspace", "--dry-run")
    assert (plan["images"], plan["to_compute"], plan["unlabelled"]) == (127, 1, 67)
    assert Features(copy / "workspace").rows["label"].count() == 60
    extract_here(copy / "workspace")
    assert status(copy / "workspace")["tables"] == [str(copy / "labels.csv")]


def test_a_workspace_that_moves_in_beside_other_images_asks_which_are_its_own(trained, tmp_path):
    extract_here(trained.workspace, goal="run")
    write_images(tmp_path / "other/images", range(100, 103))
    write_labels(tmp_path / "other/labels.csv", range(100, 103))
    moved = trained.workspace.rename(tmp_path / "other/workspace")
    with pytest.raises(LesionError, match="Name the right one"):
        extract_here(moved)
    assert extract_here(moved, trained.images)["reused"] == 126
    assert Features(moved).rows["label"].count() == 120


def test_a_copy_never_falls_back_on_the_originals_files(trained, tmp_path):
    extract_here(trained.workspace, goal="run")
    shutil.copytree(trained.images.parent, copy := tmp_path / "copy")
    assert forget(copy / "workspace", [copy / "images/img000_0.jpg"])["forgotten"] == 1
    (copy / "labels.csv").unlink()
    with pytest.raises(LesionError, match=f"{copy}/labels.csv is missing"):
        extract_here(copy / "workspace", goal="run")
    shutil.copy(trained.labels, copy)
    (copy / "images").rename(copy / "pictures")
    (copy / "pictures/img001_0.jpg").unlink()
    assert extract_here(copy / "workspace", copy / "pictures")["images"] == 124


def test_a_workspace_that_moves_alone_keeps_its_table(trained, tmp_path):
    extract_here(trained.workspace, goal="run")
    (tmp_path / "other").mkdir()
    write_labels(tmp_path / "other/labels.csv", range(100, 103))
    moved = trained.workspace.rename(tmp_path / "other/workspace")
    assert Features(moved).rows["label"].count() == 120


def test_labels_written_into_the_scheduled_predictions_are_left_alone(trained, run):
    path = Path(run(workspace=trained.workspace, goal="schedule")["predictions"])
    path.write_text(text := f"image,label\nimg060_0,{KINDS[0]}")
    write_images(trained.images, [70])
    with pytest.raises(LesionError, match="left alone"):
        run(workspace=trained.workspace, goal="schedule")
    forget(trained.workspace, ["img000_0"])
    assert path.read_text() == text


def test_a_copy_without_its_images_says_how_to_use_the_originals(trained, tmp_path):
    extract_here(trained.workspace, goal="run")
    shutil.copytree(trained.images.parent, copy := tmp_path / "copy")
    shutil.rmtree(copy / "images")
    said = lesion("run", "-w", copy / "workspace", ok=False).stderr
    assert f"using {trained.images}, name it once" in said and f"{copy}/images is missing" in said
    assert extract_here(copy / "workspace", trained.images)["reused"] == 126
