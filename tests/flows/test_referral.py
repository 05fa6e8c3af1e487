import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import as_json, jpeg, lesion, write_images, write_labels
from hypothesis import given
from hypothesis import strategies as st

from lesion_core.errors import LesionError
from lesion_core.imaging.decode import decode
from lesion_core.learning.decision import DecisionRule
from lesion_core.learning.referral import check_named, referred_classes
from lesion_core.recipes.diagnoses import BENIGN, class_name
from lesion_core.recipes.schema import Refer
from lesion_core.store.history import History
from lesion_core.store.workspace import Workspace
from lesion_core.use.prediction import predict

NAMES = ["nevus", "basal cell carcinoma", "superficial spreading melanoma"]


@pytest.mark.parametrize(
    "name",
    ["melanoma (more than 1.5 mm)", "Melanom", "黑色素瘤", "not benign", "nevus?", "1", "other"],
)
def test_a_class_that_is_not_known_to_be_benign_is_referred(name):
    assert referred_classes(["NV", "Benign", name], {}, Refer()) == [name]


@given(st.text())
def test_only_the_closed_list_is_benign(text):
    name = class_name(text)
    assert referred_classes([name], {}, Refer()) or name in BENIGN or name.casefold() in BENIGN


def test_a_recipes_class_is_benign_only_if_all_that_it_gathers_is():
    labels = {
        "moles": ["nevus", "BKL"],
        "mixed": ["NV", "Spitz"],
        "benign": ["wart"],
        "Benign": ["DF", "AK"],
    }
    assert referred_classes(list(labels), labels, Refer()) == ["mixed", "Benign"]
    assert referred_classes(["MEL", "wart", "BCC"], {}, Refer(classes=["melanoma"])) == ["MEL"]
    assert referred_classes(["MEL", "Wart", "new"], {}, Refer(benign=["wart"])) == ["MEL", "new"]


def test_a_misspelt_class_to_refer_is_refused():
    check_named(["MEL", "NV", "BCC"], {}, Refer(classes=["MEL", "SCC"]))
    check_named(["MEL", "NV", "wart"], {}, Refer(classes=["MEL", "SCC"], benign=["wart"]))
    for melanoma, named in (
        ("MEL", ["melanoam", "BCC"]),
        ("MEL", ["SCC"]),
        ("SSM", ["MEL", "BCC"]),
    ):
        with pytest.raises(LesionError, match=rf"{melanoma}.* would not be referred"):
            check_named([melanoma, "BCC", "NV"], {}, Refer(classes=named))


def test_a_prediction_of_a_referred_class_is_referred_whatever_the_threshold():
    neutral = {"logit_adjustment": np.zeros(2), "sharpness": np.ones(2), "prior": np.zeros((2, 2))}
    rule = DecisionRule(
        inverse_temperature=1, log_ratios={}, referred=[1], thresholds=(0.99, 0.99), **neutral
    )
    assert rule.answer(np.log([[0.4, 0.6], [0.6, 0.4]])).refer.tolist() == [True, False]


def test_a_schedule_does_not_promote_a_model_that_takes_a_new_class_as_benign(trained, run):
    write_labels(trained.labels, [n for n in range(60) if n % 3 < 2], 2, lambda n: NAMES[n % 3])
    first = run(workspace=trained.workspace, settings={"refer.classes": ["BCC"]})
    write_labels(trained.labels, range(60), 2, lambda number: NAMES[number % 3])
    assert run(workspace=trained.workspace, goal="schedule")["current_model"] in first["model"]
    assert f"{NAMES[2]} as benign" in History(Workspace(trained.workspace)).events[-1]["reason"]


def test_runs_name_their_classes_and_refer_an_unforeseen_one(trained, run, tmp_path):
    write_labels(trained.labels, range(60), 2, lambda number: NAMES[number % 3])
    expected = {
        "classes": {"NV": 40, "BCC": 40, NAMES[2]: 40},
        "unlabelled": 6,
        "referred_classes": ["BCC", NAMES[2]],
    }
    settings = {"refer.sensitivity": 0.5}
    for options in ({"dry_run": True}, {}, {}, {"goal": "train"}):
        result = run(workspace=trained.workspace, settings=settings, **options)
        assert result | expected == result
    assert "Taken as benign: NV." in lesion("run", "-w", trained.workspace).stdout
    with open(result["metrics"]) as file:
        assert json.load(file)["chosen"]["test"]["refer"]["classes"] == ["BCC", NAMES[2]]
    new = write_images(tmp_path / "new", range(200, 260))
    table = pd.DataFrame(predict(new, trained.workspace).columns())
    assert table["refer"][table["prediction"] != "NV"].all() and not table["refer"].all()


def test_a_blurred_or_tiny_picture_is_flagged_and_referred(trained, run, tmp_path):
    write_labels(trained.labels, range(60), 2, lambda number: NAMES[number % 3])
    run(workspace=trained.workspace, settings={"refer.sensitivity": 0.5})
    (new := tmp_path / "new").mkdir()
    pixels = decode(jpeg(0)).pixels[..., ::-1]
    cv2.imwrite(new / "blurred.png", cv2.GaussianBlur(cv2.resize(pixels, (600, 450)), (0, 0), 20))
    cv2.imwrite(new / "sharp.png", pixels)
    cv2.imwrite(new / "tiny.png", cv2.resize(pixels, (32, 24), interpolation=cv2.INTER_AREA))
    result = as_json("predict", new, "-w", trained.workspace, "-o", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv")
    assert table["poor_quality"].tolist() == table["refer"].tolist() == [True, False, True]
    assert (result["poor_quality"], result["referred"]) == (2, 2)


def test_a_schedule_does_not_promote_a_model_that_has_lost_a_malignancy(trained, run):
    write_labels(trained.labels, range(60), 2, lambda number: ["NV", "BCC", "MEL"][number % 3])
    first = run(workspace=trained.workspace)
    write_labels(trained.labels, [n for n in range(60) if n % 3 < 2], 2, lambda n: NAMES[n % 3])
    assert run(workspace=trained.workspace, goal="schedule")["current_model"] in first["model"]


def test_a_schedule_makes_no_classes_of_folders_until_a_person_has(tmp_path, recipe, run):
    for kind, name in enumerate(["smith", "jones"]):
        write_images(tmp_path / "images" / name, range(kind, 30, 3))
    options = {"workspace": tmp_path / "w", "recipe": recipe}
    assert "model" not in run(tmp_path / "images", goal="schedule", **options)
    assert not (tmp_path / "w/reports").exists()
    assert run(**options)["classes"] == {"jones": 10, "smith": 10}
    write_images(tmp_path / "images/miller", range(2, 30, 3))
    shutil.copy(write_images(tmp_path / "more", [30]) / "img030_0.jpg", tmp_path / "images/smith")
    result = run(goal="schedule", **options)
    assert (result["classes"], result["unlabelled"]) == ({"jones": 10, "smith": 11}, 10)
    assert "'miller'" in result["notes"][0]
    with open(result["report"]) as file:
        assert "miller" not in file.read()
