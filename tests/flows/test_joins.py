"""Copies and second photographs stay on one side, whatever their names and ids. The images are
synthetic, and the network is a stand-in."""

import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import simplejpeg
from helpers import KINDS, as_json, extract_here, jpeg, lesion, plan_for, write_images, write_labels
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lesionflow
from lesion_core.catalog import pairing
from lesion_core.catalog.picture_joins import PictureJoins
from lesion_core.pipeline.promotion import promote
from lesion_core.pipeline.upkeep.forget import forget
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.store.history import History
from lesion_core.store.workspace import Workspace

CHANGES = [
    lambda image: image[:, ::-1],
    lambda image: cv2.warpAffine(image, cv2.getRotationMatrix2D((64, 48), 37, 1), (128, 96)),
    lambda image: image[14:82, 19:109],
    lambda image: np.pad(image, ((16, 16), (0, 0), (0, 0))),
    lambda image: (image[::-1] * (0.9, 0.75, 0.8)).astype(np.uint8),
]


def copy_of(number, change):
    image = CHANGES[change % len(CHANGES)](simplejpeg.decode_jpeg(jpeg(number)))
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), 90)


def numbers_on(workspace, side):
    rows = lesionflow.load_features(workspace).rows
    return sorted(
        {int(name[3:6]) for name in rows["image"][rows["split"] == side] if name != "late"}
    )


def labels_of(**numbers):
    return pd.DataFrame({"image": list(numbers), "label": [KINDS[n % 3] for n in numbers.values()]})


@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 2**16), with_ids=st.sampled_from([0.5, 0, 0.9]), arrivals=st.integers(2, 3)
)
def test_random_labels_score_chance_whatever_the_ids_copies_and_order(
    tmp_path_factory, recipe, run, seed, with_ids, arrivals
):
    """Ids are missing, right, or new for each copy. A nearest neighbour would score any leak."""
    random, top, rows = np.random.default_rng(seed), tmp_path_factory.mktemp("chance"), []
    for number, label in enumerate(random.choice(["a", "b"], 100)):
        for data in (jpeg(number), *(copy_of(number, n) for n in random.choice(5, 2, False))):
            name = f"x{random.bytes(6).hex()}"
            given = random.choice([f"L{number}", name]) if random.random() < with_ids else ""
            rows.append((name, label, given, number, data))
    table = pd.DataFrame(rows, columns=["image", "label", "lesion_id", "truth", "data"])
    table[["image", "label", "lesion_id"]].to_csv(top / "labels.csv", index=False)
    (images := top / "images").mkdir()
    changes = {"systems": [{"classifier": "neighbours"}], "classifiers.neighbours.k": 1}
    changes["split.test"] = 0.5
    for batch in np.array_split(random.permutation(len(table)), arrivals):
        for row in table.iloc[batch].itertuples():
            (images / f"{row.image}.jpg").write_bytes(row.data)
        options = {"workspace": top / "w", "recipe": recipe, "settings": changes}
        result = run(images, labels=top / "labels.csv", **options)
    found = lesionflow.load_features(top / "w").rows.merge(table, on="image")
    assert found.groupby("truth")["split"].nunique().max() == 1
    lesions = found["truth"][found["split"] == "test"].nunique()
    assert lesions > 20 and found["group"].nunique() >= 98
    assert result["systems"][0]["balanced_accuracy"] == pytest.approx(0.5, abs=1.5 / lesions**0.5)


def test_evaluate_leaves_out_altered_copies_and_says_when_it_cannot(trained, tmp_path):
    outside = write_images(tmp_path / "outside", range(100, 112))
    numbers = {f"img{n}_0": n for n in range(100, 112)}
    for change, number in enumerate(numbers_on(trained.workspace, "train")[:10]):
        (outside / f"copy{change}.jpg").write_bytes(copy_of(number, change))
        numbers[f"copy{change}"] = number
    result = lesionflow.evaluate(outside, labels_of(**numbers), trained.workspace)
    assert (result["images"], result["left_out"]["seen"]) == (12, 10)
    assert "could not be recognised" not in result["headline"]
    alone = shutil.copytree(lesionflow.Model(trained.workspace).folder.url, tmp_path / "model")
    headline = lesionflow.evaluate(outside, labels_of(**numbers), alone)["headline"]
    assert "copies of its training images could not be recognised" in headline


@pytest.mark.parametrize("collected", [False, True])
def test_pictures_that_are_saved_again_keep_the_side_of_the_deleted_ones(trained, run, collected):
    fitted = {*numbers_on(trained.workspace, "train"), *numbers_on(trained.workspace, "validation")}
    for path in trained.images.glob("img0[0-5]*"):
        path.unlink()
    if collected:
        extract_here(trained.workspace)
        collect_garbage(trained.workspace)
    numbers = {f"new{n:03d}": n for n in range(60)}
    for name, number in numbers.items():
        (trained.images / f"{name}.jpg").write_bytes(copy_of(number, number))
    labels_of(**numbers).to_csv(trained.labels, index=False)
    run(workspace=trained.workspace)
    assert numbers_on(trained.workspace, "test") == sorted(set(range(60)) - fitted)


def test_a_join_across_the_sides_takes_the_test_lesion_and_can_be_overruled(trained, run):
    workspace, before = trained.workspace, run(workspace=trained.workspace)
    train, test = (numbers_on(workspace, side)[0] for side in ("train", "test"))
    (trained.images / "late.jpg").write_bytes(copy_of(train, 0))
    result = run(workspace=workspace, labels=labels_of(late=test).assign(lesion_id=f"lesion{test}"))
    assert test not in numbers_on(workspace, "test") and result["model"] != before["model"]
    assert result["groups"] == {"ids": 58, "copies": 1, "likeness": 0, "nothing": 0}
    report = workspace / "reports" / result["current_model"]
    assert "1 are joined by copies" in (report / "report.html").read_text()
    assert "<figcaption>late <b>" in (report / "private.html").read_text()

    command = ["separate", "late", trained.images / f"img{train:03d}_0.jpg", "-w", workspace]
    lesion(*command)
    assert run(workspace=workspace)["groups"]["ids"] == 60
    assert test in numbers_on(workspace, "train")
    lesion(*command, "--undo")
    assert run(workspace=workspace)["groups"]["ids"] == 58
    for names, cause in ((["img000_0", "img000_1"], "by an id"), (["late", "no"], "not an image")):
        assert cause in lesion("separate", *names, "-w", workspace, ok=False).stderr


def test_a_model_that_stays_current_is_scored_again(trained, run):
    """All labels but the validation ones are spoilt, so the new model is held back."""
    workspace, (first,) = trained.workspace, status(trained.workspace)["models"]
    kept = numbers_on(workspace, "validation")
    write_labels(trained.labels, range(60), 2, lambda n: KINDS[(n + (n not in kept)) % 3])
    run(workspace=workspace)
    history = History(Workspace(workspace))
    history.document.replace_json(history.events[:1])  # as if a schedule had trained it
    assert promote(plan_for(workspace, goal="schedule").study, unattended=True) == first["model"]
    again = status(workspace)["models"][0]["balanced_accuracy"]["value"]
    assert again < 0.4 < first["balanced_accuracy"]["value"]


def test_forget_takes_the_copies_and_names_the_models_that_saw_them(trained):
    number = numbers_on(trained.workspace, "train")[0]
    (trained.images / "turned.jpg").write_bytes(copy_of(number, 1))
    extract_here(trained.workspace)
    result = forget(trained.workspace, ["turned"])
    assert result["copies"] == [str(trained.images / f"img{number:03d}_0.jpg")]
    assert (result["forgotten"], len(result["models"])) == (2, 1)
    assert len(PictureJoins(Workspace(trained.workspace)).searched) < 126


def test_a_picture_that_comes_back_meets_the_copies_that_came_meanwhile(trained, run):
    number = numbers_on(trained.workspace, "test")[0]
    (path := trained.images / f"img{number:03d}_0.jpg").unlink()
    extract_here(trained.workspace)
    collect_garbage(trained.workspace)
    (trained.images / "late.jpg").write_bytes(copy_of(number, 0))
    run(workspace=trained.workspace)
    path.write_bytes(jpeg(number))
    extract_here(trained.workspace)
    groups = lesionflow.load_features(trained.workspace).rows.set_index("image")["group"]
    assert groups["late"] == groups[path.stem]


def test_only_new_pictures_are_searched(trained, run, monkeypatch):
    asked, search = [], pairing.search
    monkeypatch.setattr(pairing, "search", lambda *a: asked.append(len(a[1])) or search(*a))
    write_images(trained.images, [200, 201])
    extract_here(trained.workspace)
    assert as_json("run", "-w", trained.workspace, "--dry-run")["then"][0].startswith("group: 2 ")
    for _ in range(2):
        run(workspace=trained.workspace)
    assert asked == [2]


def test_a_table_in_each_sides_folder_gives_the_split_and_copies_across_it_give_way(
    tmp_path, recipe, run
):
    sides = {"train": range(18), "valid": range(18, 24), "test": range(24, 30)}
    for side, numbers in sides.items():
        (folder := tmp_path / "data" / side).mkdir(parents=True)
        names = {f"p{n}_jpg.rf.{view}ab{n}.jpg": n for n in numbers for view in (0, 1)}
        for name, number in names.items():  # only their names join these two
            (folder / name).write_bytes(jpeg(number + 300 * int(name.split(".rf.")[1][0])))
        if side == "test":
            (folder / "other.jpg").write_bytes(copy_of(0, 1))
            names["other.jpg"] = 0
        labels_of(**names).to_csv(folder / "_classes.csv", index=False)
    tables = sorted(tmp_path.glob("data/*/_classes.csv"))
    result = run(tmp_path / "data", labels=tables, workspace=tmp_path / "w", recipe=recipe)
    rows = lesionflow.load_features(tmp_path / "w").rows
    assert rows["split"].value_counts().to_dict() == {"train": 37, "validation": 12, "test": 12}
    assert rows["group"].nunique() == 30
    assert any("1 images that your split holds out" in note for note in result["notes"])
