"""Each command keeps what a model has seen apart from what it is scored on."""

import pandas as pd
import pytest
from helpers import KINDS, as_json, extract_here, jpeg, lesion, write_images, write_labels

import lesionflow
from lesion_core.encoders import spec
from lesion_core.recipes.imaging import Segmentation
from lesion_core.store.weights import Weights


def test_a_refit_model_is_not_scored_on_new_lesions_of_its_patients(trained, run, tmp_path):
    def table(numbers):
        rows = [(f"img{n:03d}_0", KINDS[n % 3], f"P{n % 300}") for n in numbers]
        return pd.DataFrame(rows, columns=["image", "label", "patient_id"])

    model = run(workspace=trained.workspace, metadata=table(range(60)), refit=True)["model"]
    new = write_images(tmp_path / "new", range(300, 369))
    for location in (trained.workspace, model):
        result = lesionflow.evaluate(new, table(range(300, 369)), location)
        assert (result["images"], result["left_out"]["seen"]) == (9, 60)


def test_an_exported_split_is_kept_when_images_are_added(tmp_path, recipe, run):
    images, labels = write_images(tmp_path / "images", range(30)), tmp_path / "labels.csv"
    extract_here(
        tmp_path / "w", images, goal="run", labels=write_labels(labels, range(90)), recipe=recipe
    )
    lesion("export", "-w", tmp_path / "w", "-o", tmp_path / "f.parquet")
    write_images(images, range(30, 90))
    run(workspace=tmp_path / "w")
    now = lesionflow.load_features(tmp_path / "w").rows
    assert now["split"][:30].tolist() == pd.read_parquet(tmp_path / "f.parquet")["split"].tolist()


def test_an_export_says_when_the_current_model_has_seen_its_test_images(trained, run, tmp_path):
    command = ["export", "-w", trained.workspace, "-o", tmp_path / "f.parquet"]
    run(workspace=trained.workspace, settings={"split.seed": 1})
    assert as_json(*command)["test_images_seen"] == 0
    lesion("restore", "-w", trained.workspace)
    assert "do not score that model" in lesion(*command).stdout


def test_forgetting_a_table_says_that_the_split_stays(trained):
    assert "keep the side" in lesion("forget", trained.labels, "-w", trained.workspace).stdout


def test_a_picture_that_was_saved_again_under_another_label_is_noted(trained, run):
    (trained.images / "again.jpg").write_bytes(jpeg(0, quality=80))
    labels = pd.DataFrame({"image": ["again"], "label": [KINDS[1]]})
    notes = run(workspace=trained.workspace, labels=labels)["notes"]
    assert any(note.startswith("1 pictures stand under two names") for note in notes)


@pytest.mark.parametrize("trained_edges", [False, True])
def test_outlines_follow_the_version_of_the_edge_network(monkeypatch, trained_edges):
    def key():
        edges = spec.Encoder(weights=Weights(architecture="edges", checksum="0"), size=(128, 128))
        edges = edges if trained_edges else None
        return spec.OutlineSpec(size=450, segmentation=Segmentation(), edges=edges).key

    before = key()
    monkeypatch.setitem(spec.ENCODE_VERSIONS, "float32", 2)
    assert (key() != before) == trained_edges


def test_predict_reads_metadata_that_can_be_iterated_only_once(trained, tmp_path):
    rows = lesionflow.load_features(trained.workspace).rows
    number = int(rows["image"][rows["split"] == "train"].iloc[0][3:6])
    table = pd.DataFrame({"image": ["img300_0"], "lesion_id": [f"lesion{number}"]})
    table.to_csv(tmp_path / "ids.csv", index=False)
    new = write_images(tmp_path / "new", [300])
    assert not lesionflow.predict(new, trained.workspace).seen[0]
    for metadata in ([tmp_path / "ids.csv"], tmp_path.glob("ids.*"), iter([table])):
        assert lesionflow.predict(new, trained.workspace, metadata).seen[0]
