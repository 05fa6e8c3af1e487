import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from helpers import as_json, extract_here, flip_a_bit, lesion, parts, snapshot, write_images
from PIL import Image

import lesion_flows
from lesion_core.errors import NewerFormat
from lesion_core.pipeline.upkeep.forget import forget, readmit
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.store.keys import checksum
from lesion_core.use.export import Features
from lesion_core.use.prediction import predict


def test_verify_finds_a_deleted_chunk_and_the_next_run_recomputes_just_that(trained):
    before = Features(trained.workspace).numpy()
    lesion("verify", "-w", trained.workspace)
    chunk = next(trained.workspace.glob("results/features-*/values/*.zarr/c.*"))
    rows = zarr.open_array(chunk.parent).shape[0]
    chunk.unlink()
    assert chunk.parent.name in lesion("verify", "-w", trained.workspace, ok=False).stdout
    assert extract_here(trained.workspace)["computed"] == rows
    np.testing.assert_allclose(Features(trained.workspace).numpy(), before, atol=1e-4)


@pytest.mark.parametrize(
    "pattern",
    [
        "results/outlines-*/rows/*",
        "state/setup/*",
        "state/splits/*/*",
        "state/files/*",
        "artifacts/systems/*/*",
        "weights/*",
        "models/*/parameters.*",
        "models/*/weights.*",
        "models/*/model.json",
        "reports/*/report.html",
    ],
)
def test_a_flipped_bit_anywhere_is_found_and_mended(trained, run, pattern):
    before = run(workspace=trained.workspace)
    flip_a_bit(next(trained.workspace.glob(pattern)))
    assert len(verify(trained.workspace)["damaged"]) == 1
    after = run(workspace=trained.workspace)
    assert (after["model"], after["systems"]) == (before["model"], before["systems"])
    assert verify(trained.workspace)["ok"] and predict(trained.images, after["model"]).ids


def test_damage_that_training_meets_is_recomputed_in_the_same_run(trained, run):
    chunks = trained.workspace.glob("results/features-*/values/*.zarr/c.*")
    flip_a_bit(max(chunks, key=lambda path: path.stat().st_size))  # a small one may have no labels
    result = run(workspace=trained.workspace, settings={"classifiers.logistic.c": 3})
    assert 0 < result["computed"] <= 64 and verify(trained.workspace)["ok"]


def test_gc_merges_and_removes_only_what_nothing_refers_to(trained):
    extract_here(trained.workspace, settings={"features.lesion.view": "crop"})
    extract_here(
        trained.workspace, settings={"features.lesion.view": "whole", "features.lesion.size": 32}
    )
    (trained.images / "img062_0.jpg").unlink()
    extract_here(trained.workspace)
    (orphan := parts(trained.workspace)[0].parents[1] / "values/dead-3.zarr").mkdir()
    (orphan / "zarr.json").touch()
    before = Features(trained.workspace).numpy()
    assert collect_garbage(trained.workspace)["freed_bytes"] > 0
    assert len(parts(trained.workspace)) == 3  # the recipe's two sets, and the model's masked one
    assert status(trained.workspace)["features"] == {"whole": 125, "lesion": 125}
    np.testing.assert_array_equal(Features(trained.workspace).numpy(), before)
    assert not orphan.exists() and verify(trained.workspace)["ok"]
    assert extract_here(trained.workspace)["computed"] == 0


def test_forget_erases_an_image_keeps_it_out_and_names_the_models(trained):
    model = lesion_flows.run(workspace=trained.workspace)["current_model"]
    rows = Features(trained.workspace).rows
    name = rows["image"][rows["split"] == "train"].iloc[0]
    content = checksum((trained.images / f"{name}.jpg").read_bytes())
    assert as_json("forget", name, "-w", trained.workspace)["models"] == [model]
    result = extract_here(trained.workspace)
    assert (result["images"], result["computed"], result["skipped"]) == (125, 0, {"withdrawn": 1})
    for path, data in snapshot(trained.workspace).items():
        text = str(pq.read_table(path).to_pydict()).encode() if path.suffix == ".parquet" else data
        assert name.encode() not in text
        assert "results" not in path.parts or content.encode() not in text
    readmit(trained.workspace, [trained.images / f"{name}.jpg"])
    assert extract_here(trained.workspace)["computed"] == 1


def test_forget_drops_a_source_even_if_it_is_gone(trained, tmp_path):
    other = write_images(tmp_path / "other", [1, 300])
    extract_here(trained.workspace, other)
    shutil.rmtree(other)
    assert forget(trained.workspace, [other]) | {"dropped": 0} == {
        "forgotten": 1,
        "dropped": 0,
        "models": [],
        "relearn": False,
        "split_kept": False,
        "copies": [],
    }
    assert extract_here(trained.workspace)["reused"] == 126


def test_newer_formats_are_refused_untouched(trained):
    (card,) = trained.workspace.glob("models/*/model.json")
    for file in (card, trained.workspace / "workspace.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    before = snapshot(trained.workspace)
    for call in (verify, collect_garbage, status, lambda w: lesion_flows.run(workspace=w)):
        with pytest.raises(NewerFormat, match="format 99"):
            call(trained.workspace)
    with pytest.raises(NewerFormat, match="model of format 99"):
        predict(trained.images, card.parent)
    assert snapshot(trained.workspace) == before


def test_exports_and_arrays_agree(trained, tmp_path):
    features = Features(trained.workspace)
    for name in ("f.parquet", "f.zarr", "f.zarr"):
        lesion("export", "-w", trained.workspace, "-o", tmp_path / name)
    table = pq.read_table(tmp_path / "f.parquet")
    assert table.column_names == ["image", "label", "group", "split", "whole", "lesion"]
    assert table["label"].null_count == table["split"].null_count == 6
    assert table.to_pandas().groupby("group")["split"].nunique().max() == 1
    for values in (
        table["lesion"].to_pylist(),
        zarr.open_group(tmp_path / "f.zarr")["lesion"][:],
        lesion_flows.dask_array(features, "lesion").compute(scheduler="sync"),
        features.pandas("lesion"),
    ):
        np.testing.assert_array_equal(values, features.numpy("lesion"))


def test_segment_writes_masks_at_each_images_own_size(tmp_path):
    images = write_images(tmp_path / "images", range(2))
    Image.open(images / "img000_0.jpg").resize((1280, 960)).save(images / "large.png")
    assert as_json("segment", images, "-o", tmp_path / "out", "--roi")["images"] == 3
    mask = np.asarray(Image.open(tmp_path / "out/large_segmentation.png"))
    assert mask.shape == (960, 1280) and set(np.unique(mask)) == {0, 255}
    region = Image.open(tmp_path / "out/roi/large_roi.png")
    assert region.size == (mask.any(0).sum(), mask.any(1).sum())


def test_an_image_can_be_forgotten_after_its_file_is_gone(trained):
    rows = Features(trained.workspace).rows
    name = rows["image"][rows["split"] == "train"].iloc[0]
    (trained.images / f"{name}.jpg").unlink()
    extract_here(trained.workspace)
    assert len(forget(trained.workspace, [name])["models"]) == 1
    assert status(trained.workspace)["features"] == {"whole": 125, "lesion": 125}


def test_train_and_export_follow_a_rename(trained):
    (trained.images / "moved").mkdir()
    (trained.images / "img000_0.jpg").rename(trained.images / "moved/img000_0.jpg")
    assert lesion_flows.train(workspace=trained.workspace)["reused"] == 126
    assert len(Features(trained.workspace).rows) == 126
