"""A file that cannot be read now is neither deleted nor at fault."""

import errno
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import extract_here, jpeg, plan_for, write_images

from lesion_core.catalog import sources
from lesion_core.catalog.listing import list_files
from lesion_core.errors import LesionError
from lesion_core.extraction import compute
from lesion_core.extraction.shard import run_shard
from lesion_core.pipeline.upkeep.forget import forget
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.store.setup import StoredSetup
from lesion_core.store.workspace import Workspace
from lesion_core.use.export import Features


@pytest.fixture
def linked(tmp_path, recipe):
    """Three images, and three more behind a link to another disk."""
    images = write_images(tmp_path / "images", range(3))
    (images / "archive").symlink_to(write_images(tmp_path / "disk", range(3, 6)))
    extract_here(tmp_path / "w", images, recipe=recipe)
    return images, tmp_path / "disk", tmp_path / "w"


def deny(monkeypatch, owner, name, ending):
    """Permissions do not stop root, so the call is made to fail as it would for others."""
    call = getattr(owner, name)

    def denied(path):
        if str(path).endswith(ending):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return call(path)

    monkeypatch.setattr(owner, name, denied)


@pytest.mark.parametrize("fault", ["gone", "empty", "loop", "closed folder", "closed file"])
def test_known_images_that_are_out_of_reach_stop_the_run_and_keep_their_features(linked, fault):
    images, disk, workspace = linked
    with pytest.MonkeyPatch.context() as patch:
        if fault == "closed folder":
            deny(patch, os, "scandir", "archive")
        elif fault == "closed file":
            (disk / "img004_0.jpg").chmod(0o600)
            deny(patch, sources, "read_file", "img004_0.jpg")
        else:
            disk.rename(disk.with_name("away"))
        if fault == "empty":
            disk.mkdir()
        elif fault == "loop":
            disk.symlink_to(disk)
        with pytest.raises(LesionError, match=f"out of reach.*{images}/archive"):
            extract_here(workspace)
        collect_garbage(workspace)
        assert len(Features(workspace).rows) == 6
    if disk.is_symlink():
        disk.unlink()
    if disk.with_name("away").exists():
        disk.with_name("away").rename(disk)
    assert extract_here(workspace)["reused"] == 6


def test_images_behind_a_lost_link_can_be_withdrawn_or_found_elsewhere(linked):
    images, disk, workspace = linked
    (disk / "img003_0.jpg").rename(images / "img003_0.jpg")
    shutil.rmtree(disk)
    with pytest.raises(LesionError, match="2 of the workspace's images"):
        extract_here(workspace)
    forget(workspace, [images / "archive"])
    assert [own["path"] for own in extract_here(workspace)["failed"]] == [f"{images}/archive"]


def test_a_subfolder_that_was_a_mount_is_not_emptied_by_unmounting(tmp_path, recipe):
    images = write_images(tmp_path / "images", range(2))
    for name, number in (("disk", 2), ("inbox", 3)):
        write_images(images / name, [number])
    extract_here(workspace := tmp_path / "w", images, recipe=recipe)
    (images / "inbox/img003_0.jpg").unlink()
    assert extract_here(workspace)["images"] == 3
    setup = StoredSetup(Workspace(workspace))  # as a scan records it: mounting needs privileges
    setup.value.sources[0].mounts = ["disk"]
    setup.save()
    (images / "disk/img002_0.jpg").unlink()
    with pytest.raises(LesionError, match="its disk is away"):
        extract_here(workspace)


def test_an_emptied_subfolder_may_be_a_mount_point_until_it_is_removed(linked):
    images, _, workspace = linked
    extract_here(workspace, write_images(images / "melanoma", range(10, 15)).parent)
    for path in (images / "melanoma").iterdir():
        path.unlink()
    with pytest.raises(LesionError, match="remove the folder too"):
        extract_here(workspace)
    (images / "melanoma").rmdir()
    assert extract_here(workspace)["images"] == 6


@pytest.mark.parametrize("options", ['"JPEG", progressive=True', '"WEBP"'])
def test_a_lack_of_memory_while_decoding_is_not_blamed_on_the_file(options):
    code = f"""
import io, resource, psutil
from PIL import Image
from lesion_core.imaging.decode import decode
Image.linear_gradient("L").resize((5000, 4000)).convert("RGB").save(file := io.BytesIO(), {options})
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (20 << 20), -1))
decode(file.getvalue(), size=450)
"""
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "MemoryError" in error.splitlines()[-1]


def test_a_mount_point_that_holds_only_a_note_is_empty(tmp_path, recipe):
    extract_here(tmp_path / "w", write_images(tmp_path / "a", [0]), recipe=recipe)
    extract_here(tmp_path / "w", write_images(tmp_path / "b", [1]))
    (tmp_path / "b/img001_0.jpg").rename(tmp_path / "b/.DS_Store")
    with pytest.raises(LesionError, match="missing or empty"):
        extract_here(tmp_path / "w")


def test_odd_subfolders_are_named_and_hide_no_image(tmp_path, recipe, monkeypatch):
    images = write_images(tmp_path / "images", [0])
    (write_images(images / "project", [1]) / "workspace.json").write_text('{"format": 1}')
    write_images(images / "closed", [2])
    (images / "itself").symlink_to("itself")
    (images / "above").symlink_to(".")
    deny(monkeypatch, os, "scandir", "closed")
    extract_here(images / "study", images, recipe=recipe)
    write_images(images / "study/more", [3])
    result = extract_here(images / "study")
    assert (result["computed"], result["reused"]) == (1, 2)
    assert sorted(own["path"] for own in result["failed"]) == [
        f"{images}/closed",
        f"{images}/itself",
    ]
    assert result["skipped"] == {"not an image": 1, "link to a folder above it": 1}


@pytest.mark.parametrize("error", [RuntimeError("CUDA out of memory"), KeyError(1), MemoryError()])
def test_a_fault_of_the_machine_fails_the_run_and_blames_no_image(linked, monkeypatch, error):
    images, _, workspace = linked
    write_images(images, [9])

    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises(LesionError, match=type(error).__name__):
        patch.setattr(compute, "segment", fail)
        extract_here(workspace)
    result = extract_here(workspace)
    assert (result["computed"], result["failed"]) == (1, [])


def test_after_planning_a_deleted_file_is_set_aside_and_a_lost_disk_is_an_error(linked):
    images, disk, workspace = linked
    write_images(images, [8])
    (shard,) = plan_for(workspace).extraction.shards(1, 8)
    (images / "img008_0.jpg").unlink()
    assert list(run_shard(shard).set_aside.values()) == ["it was moved or deleted during the run"]
    write_images(disk, [9])
    (shard,) = plan_for(workspace).extraction.shards(1, 8)
    shutil.rmtree(disk)
    with pytest.raises(LesionError, match=r"img009_0\.jpg cannot be read"):
        run_shard(shard)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_zips_members_are_read_whole_and_a_damaged_one_is_named(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", method) as archive:
        for number in range(3):
            with archive.open(f"{number}.jpg", "w", force_zip64=True) as member:
                member.write(jpeg(number))
        second = archive.getinfo("1.jpg").header_offset
    data = bytearray(path.read_bytes())
    data[second + 500] ^= 1
    path.write_bytes(b"a program in front" + data)
    listing = list_files([str(path)])
    assert [failure.path for failure in listing.failed] == [f"{path}/1.jpg"]
    assert [sources.read(*file[:2]) for file in listing.files] == [jpeg(0), jpeg(2)]
