import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import KINDS, as_json, jpeg, lesion, snapshot, write_images, write_labels
from sklearn.ensemble import ExtraTreesClassifier

import lesion_flows
from lesion_core.errors import LesionError
from lesion_core.store.history import History
from lesion_core.store.keys import checksum
from lesion_core.store.workspace import Workspace
from lesion_core.use.evaluation import evaluate
from lesion_core.use.export import Features
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict


def metrics_of(result):
    with open(result["metrics"]) as file:
        return json.load(file)


def test_with_nothing_to_do_no_server_starts_and_nothing_is_computed(trained):
    for _ in range(2):  # after the move, and then as it was last time
        result = as_json(
            "run", "-w", trained.workspace, env=os.environ | {"PREFECT_API_URL": "nothing://"}
        )
        assert (result["images"], result["computed"], result["reused"]) == (126, 0, 126)
    assert os.path.exists(result["report"]) and result["systems"][0]["balanced_accuracy"] > 0.6
    assert "synthetic" in result["headline"]
    assert len(as_json("status", "-w", trained.workspace)["models"]) == 1


def test_the_saved_model_is_the_evaluated_one_and_needs_nothing_else(trained, tmp_path):
    result = lesion_flows.run(workspace=trained.workspace)
    rows = Features(trained.workspace).rows.set_index("image")
    shutil.copytree(result["model"], tmp_path / "model")
    shutil.rmtree(trained.workspace)
    bare = os.environ | {"LESION_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    lesion(
        "predict", trained.images, "--model", tmp_path / "model", "-o", tmp_path / "p.csv", env=bare
    )
    table = pd.read_csv(tmp_path / "p.csv", index_col="image").join(rows)
    np.testing.assert_allclose(table[list(KINDS[:3])].sum(axis=1), 1)
    test = table[table["split"] == "test"]
    recalls = (test["prediction"] == test["label"]).groupby(test["label"]).mean()
    assert recalls.mean() == pytest.approx(result["systems"][0]["balanced_accuracy"])
    assert (table["seen"] == table["split"].isin(["train", "validation"])).all()
    stored = b"".join(snapshot(tmp_path / "model").values())
    assert (
        b"img00" not in stored and b"lesion1" not in stored and bytes(tmp_path.parent) not in stored
    )


def test_a_changed_label_or_classifier_retrains_and_extracts_nothing(trained, run):
    first = run(workspace=trained.workspace)
    write_labels(trained.labels, range(63), views=2)
    (trained.images / "img000_0.jpg").unlink()
    second = run(workspace=trained.workspace, goal="train")
    third = run(workspace=trained.workspace, classifier=ExtraTreesClassifier(20))
    assert second["computed"] == third["computed"] == 0
    assert not (trained.workspace / "artifacts/reduced").exists()
    assert sum(part["images"] for part in metrics_of(second)["data"]["split"].values()) == 125
    assert [own["name"] for own in third["systems"]] == ["ExtraTreesClassifier"]
    assert metrics_of(third)["previous"]["model"] == metrics_of(second)["model"]
    for result in (first, second, third):
        assert len(predict(trained.images / "img001_0.jpg", result["model"]).ids) == 1


def test_random_labels_score_chance_though_every_image_is_there_twice(tmp_path, recipe, run):
    """Some copies are the same bytes and the rest are encoded anew, under unrelated names and
    without lesion ids. A nearest neighbour would score 1 on any copy that leaked."""
    (images := tmp_path / "images").mkdir()
    rows = ["image,label"]
    for number, label in enumerate(np.random.default_rng(0).choice(["a", "b"], 400)):
        for name, quality in ((f"x{number}", 95), (f"y{999 - number}", 95 - number % 4 * 3)):
            (images / f"{name}.jpg").write_bytes(jpeg(number, quality=quality))
            rows.append(f"{name},{label}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    settings = {"systems": [{"classifier": "neighbours"}], "classifiers.neighbours.k": 1}
    settings |= {"split.test": 0.4, "paper.compare": True}
    result = run(
        images,
        labels=tmp_path / "labels.csv",
        workspace=tmp_path / "w",
        recipe=recipe,
        settings=settings,
    )
    (system,) = result["systems"]
    assert system["balanced_accuracy"] == pytest.approx(0.5, abs=0.12)  # three standard errors
    assert system["paper_protocol_with_leaks"] > 0.64
    assert result["grouped_by"] == "picture" and "groups were estimated" in result["headline"]


def test_augmented_views_are_of_training_images_only_and_are_kept(trained, run):
    settings = {"balance": {"method": "augment", "factors": {KINDS[0]: 9}, "max_factor": 3}}
    result = run(workspace=trained.workspace, settings=settings)
    rows = Features(trained.workspace).rows
    wanted = ((rows["split"] == "train") & (rows["label"] == KINDS[0])).sum()
    assert result["computed"] == wanted
    assert as_json("status", "-w", trained.workspace)["features"]["whole"] == 126 + 2 * wanted
    assert run(workspace=trained.workspace, settings={"classifiers.logistic.c": 1})["computed"] == 0


def test_evaluate_leaves_out_what_the_model_has_seen(trained, tmp_path):
    outside = write_images(tmp_path / "outside", range(100, 130))
    rows = Features(trained.workspace).rows
    first, second = (int(name[3:6]) for name in rows["image"][rows["split"] == "train"][:4:2])
    (outside / f"img{first:03d}_0.jpg").write_bytes(jpeg(first, view=7))  # known by its lesion id
    (outside / "img130_0.jpg").write_bytes(jpeg(second, quality=80))  # known by its picture
    labels = write_labels(tmp_path / "outside.csv", [first, *range(100, 131)])
    result = as_json("evaluate", outside, "--labels", labels, "-w", trained.workspace)
    assert (result["images"], result["left_out"]["seen"]) == (30, 2)
    assert result["balanced_accuracy"] > 0.6


def test_a_model_holds_no_hash_of_an_id_and_its_workspace_checks_them(trained, run, tmp_path):
    rows = [f"img{n:03d}_0,{KINDS[n % 3]},{n % 2 + 1},{40_000 + n // 2}" for n in range(60)]
    trained.labels.write_text("\n".join(["image,label,lesion_id,mrn", *rows]))
    model = run(workspace=trained.workspace)["model"]
    shutil.copytree(model, copy := tmp_path / "model")
    contents = {checksum(path.read_bytes()) for path in trained.images.iterdir()}
    hashes = set(re.findall("[0-9a-f]{32}", (copy / "model.json").read_text()))
    assert len(hashes) == 2  # of the weights and the parameters
    for seen in Model(copy).parameters.seen.values():
        assert set(seen.contents.astype(str)) <= contents
    (again := tmp_path / "again").mkdir()
    for number in range(60):
        (again / f"img{number:03d}_0.jpg").write_bytes(jpeg(number + 300))
    inside, alone = (evaluate(again, trained.labels, own) for own in (model, copy))
    assert inside["left_out"]["seen"] > 40 and "could not be checked" not in inside["headline"]
    assert alone["left_out"]["seen"] == 0 and "could not be checked" in alone["headline"]


def test_refit_trains_on_everything_and_says_whose_figures_it_shows(trained, run):
    before = run(workspace=trained.workspace)
    after = run(workspace=trained.workspace, settings={"refit": True})
    assert after["systems"] == before["systems"] and "predecessor" in after["headline"]
    assert Model(after["model"]).card.refit_of == Model(before["model"]).id
    with pytest.raises(LesionError, match="trained or chosen on all 120"):
        evaluate(trained.images, trained.labels, trained.workspace)


def test_a_class_too_small_to_evaluate_is_named(trained, run):
    write_labels(trained.labels, range(61), 2, lambda n: "rare" if n == 60 else KINDS[n % 3])
    result = run(workspace=trained.workspace)
    assert any(note.startswith("rare is too small to evaluate") for note in result["notes"])
    assert "3 of 4 classes" in result["headline"]


def test_unattended_runs_keep_the_better_model_and_predict_for_new_images(trained, run):
    good = run(workspace=trained.workspace, goal="schedule")
    assert good["predicted"] == 6
    rows = Features(trained.workspace).rows
    training = {int(name[3:6]) for name in rows["image"][rows["split"] == "train"]}
    write_labels(trained.labels, range(60), 2, lambda n: KINDS[(n + (n in training)) % 3])
    write_images(trained.images, [70])
    bad = run(workspace=trained.workspace, goal="schedule")
    assert bad["model"] != good["model"] and bad["current_model"] == good["current_model"]
    assert "img070_0" in pd.read_csv(bad["predictions"])["image"].tolist()
    lesion("restore", os.path.basename(bad["model"]), "-w", trained.workspace)
    assert (
        run(workspace=trained.workspace, goal="schedule")["current_model"] != good["current_model"]
    )
    assert History(Workspace(trained.workspace)).restore() == good["current_model"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere"], "nowhere does not exist"),
        (["run", "--labels", "nowhere.csv"], "nowhere.csv does not exist"),
        (["run", "--set", "split.size=1"], "split.size: unknown key"),
        (["extract", "--precision", "half"], "'float32', 'bfloat16' or 'int8'"),
        (["export", "-o", "features.xlsx"], "must end in .parquet or .zarr"),
        (["forget", "nobody"], "nothing was forgotten"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(trained, arguments, message):
    before = snapshot(trained.workspace / "state")
    done = lesion(*arguments, "-w", trained.workspace, ok=False, cwd=trained.workspace.parent)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert snapshot(trained.workspace / "state") == before
