"""Cross-validation, comparisons, predictions for each image, and reports for print. The images are
synthetic, and the network is a stand-in."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import KINDS, as_json, lesion, plan_for, snapshot, write_images, write_labels
from sklearn import metrics as reference

import lesionflow
from lesion_core.errors import LesionError
from lesion_core.extraction.trained import all_trained
from lesion_core.pipeline.upkeep.forget import forget
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.store.workspace import Workspace

CLASSES = sorted(KINDS[:3])
SYSTEMS = [
    {"classifier": "logistic"},
    {"classifier": "logistic", "options": {"c": 1e-4}},
    {"classifier": "network"},
    {"classifier": "ensemble"},
]


def edit(path, **columns):
    table = pd.read_csv(path)
    number = table["image"].str[3:6].astype(int)
    table.assign(**{name: number.map(make) for name, make in columns.items()}).to_csv(
        path, index=False
    )


def assert_follow(systems, path):
    """Each system's figures from its predictions, by scikit-learn."""
    table = pd.read_csv(path)
    assert set(table["system"]) == {system["name"] for system in systems}
    for system in systems:
        rows = table[table["system"] == system["name"]]
        expected = {
            "balanced_accuracy": reference.balanced_accuracy_score(
                rows["label"], rows["prediction"]
            ),
            "auc": reference.roc_auc_score(rows["label"], rows[CLASSES], multi_class="ovr"),
        }
        assert {name: system["test"][name]["value"] for name in expected} == pytest.approx(expected)
    return table


def test_a_run_counts_patients_and_gives_the_predictions_behind_its_figures(trained, run):
    edit(trained.labels, patient_id=lambda n: f"P{n // 2}", age=lambda n: 20 + n)
    settings = {"systems": SYSTEMS, "split.seed": 1}
    result = run(workspace=trained.workspace, settings=settings)
    totals = pd.DataFrame(result["split"]).T[["images", "lesions", "patients"]].sum()
    assert totals.tolist() == [120, 60, 30]
    test = result["split"]["test"]
    assert (
        f"{test['lesions']} held-out synthetic lesions of {test['patients']} patients"
        in result["headline"]
    )
    report = json.loads(Path(result["metrics"]).read_text())
    table = assert_follow(report["systems"], result["test_predictions"])
    rows = lesionflow.load_features(trained.workspace).rows
    assert set(table["image"]) == set(rows["image"][rows["split"] == "test"])
    assert len(result["comparisons"]) == 6 and "logistic c=0.0001" in set(table["system"])
    assert list(report["chosen"]["slices"]["age"]) == ["under 40", "40 to 59", "60 and over"]
    informed = pd.read_csv(
        Path(result["test_predictions"]).with_name("predictions-with-details.csv")
    )
    chosen = informed[informed["system"] == report["chosen"]["name"]]
    accuracy = reference.balanced_accuracy_score(chosen["label"], chosen["prediction"])
    assert report["chosen"]["with_details"]["balanced_accuracy"]["value"] == pytest.approx(accuracy)

    folder = Path(result["report"]).parent
    for kinds, pattern in (((".svg", ".pdf"), "figures/*"), ((".csv", ".tex"), "tables/*")):
        first, second = ({p.stem for p in folder.glob(pattern + kind)} for kind in kinds)
        assert first == second and len(first) >= 5
    text = (folder / "methods.txt").read_text()
    assert "seeds were 1" in text and "scikit-learn" in text and "patients" in text

    forget(trained.workspace, [name := table["image"][0]])
    assert not any(
        name.encode() in data
        for path, data in snapshot(trained.workspace).items()
        if "state" not in path.parts
    )


def test_validation_labels_shape_no_model(trained, run):
    """They are kept for promotion. This covers the choice, the calibration and early stopping."""
    settings = {"systems": SYSTEMS, "refer.benign": [KINDS[0]], "refer.sensitivity": 0.8}
    before = pd.read_csv(run(workspace=trained.workspace, settings=settings)["test_predictions"])
    rows = lesionflow.load_features(trained.workspace).rows
    spoilt = set(rows["image"][rows["split"] == "validation"].str[3:6].astype(int))
    edit(trained.labels, label=lambda n: KINDS[(n + (n in spoilt)) % 3])
    shutil.rmtree(trained.workspace / "artifacts")
    after = pd.read_csv(run(workspace=trained.workspace)["test_predictions"])
    pd.testing.assert_frame_equal(before, after)
    assert not before["refer"].all()


def test_too_few_cases_for_a_threshold_are_said_by_the_report_and_by_predict(
    trained, run, tmp_path
):
    result = run(workspace=trained.workspace, settings={"refer.benign": list(KINDS[:2])})
    assert "Every image is referred. A threshold for 95%" in Path(result["report"]).read_text()
    said = lesion(
        "predict",
        trained.images / "img061_0.jpg",
        "-w",
        trained.workspace,
        "-o",
        tmp_path / "p.csv",
    )
    assert "needs 19 lesions" in said.stdout


def test_crossval_holds_each_group_out_once_is_cached_and_leaves_the_workspace_as_it_was(trained):
    before = status(trained.workspace)
    command = ["crossval", "-w", trained.workspace, "--folds", 3, "--workers", 1]
    command += ["--set", 'systems=[{classifier="logistic"}, {classifier="neighbours"}]']
    result = as_json(*command)
    assert [len(system["folds"]) for system in result["systems"]] == [3, 3]
    assert len(result["comparisons"]) == 1 and "over 3 folds" in result["headline"]
    report = json.loads(Path(result["metrics"]).read_text())
    table = assert_follow(report["systems"], result["predictions"])
    assert len(table) == 240 and table.groupby(table["image"].str[:6])["fold"].nunique().max() == 1
    chosen = table[table["chosen"]]
    assert reference.balanced_accuracy_score(
        chosen["label"], chosen["prediction"]
    ) == pytest.approx(report["balanced_accuracy"])
    assert table.groupby(["fold", "label"]).size().agg(np.ptp) <= 4
    again = as_json(*command)
    assert again["systems"] == result["systems"] and not again["seconds"]["stages"]
    assert "within noise" in lesion(*command).stdout
    after = status(trained.workspace)
    assert [after[key] == before[key] for key in ("models", "last_run")] == [True, True]
    assert not plan_for(trained.workspace, goal="run").has_work
    collect_garbage(trained.workspace)
    assert verify(trained.workspace)["ok"]


def test_a_folds_own_labels_shape_none_of_its_predictions(trained, run):
    """One lesion lies in two clinics, and one in none."""
    edit(trained.labels, Clinic=lambda n: "" if n == 59 else "AB"[n % 2])
    table = pd.read_csv(trained.labels, keep_default_na=False)
    table.loc[1, "Clinic"] = "B"
    table.to_csv(trained.labels, index=False)
    options = {"workspace": trained.workspace, "by": "clinic", "settings": {"systems": SYSTEMS}}
    result = run(call=lesionflow.crossval, **options)
    assert [(fold["name"], fold["images"]) for fold in result["folds"]] == [("A", 59), ("B", 59)]
    assert "2 images have no clinic, so they only trained." in result["notes"]
    before = pd.read_csv(result["predictions"])
    edit(trained.labels, label=lambda n: KINDS[(n + (n % 2 == 0)) % 3])
    after = pd.read_csv(run(call=lesionflow.crossval, **options)["predictions"])
    ours, theirs = (
        t[t["fold"] == "A"].set_index(["system", "image"]).sort_index()[CLASSES]
        for t in (before, after)
    )
    pd.testing.assert_frame_equal(ours, theirs)


def test_ids_and_names_stay_out_of_what_is_shared(trained, run, tmp_path):
    edit(trained.labels, mrn=lambda n: f"Jane{n // 15}", **{"Skin type rated by": lambda n: "Jane"})
    folder = Path(
        run(call=lesionflow.crossval, workspace=trained.workspace, by="mrn")["report"]
    ).parent
    for number in range(100, 131):
        write_images(
            tmp_path / "new" / ("Jane" if number == 130 else f"class {number % 3}"), [number]
        )
    mapping = {f"class {n}": KINDS[n] for n in range(3)}
    result = lesionflow.evaluate(
        tmp_path / "new", workspace=trained.workspace, map=mapping, output=tmp_path / "o"
    )
    assert result["left_out"]["other_classes"] == {"Jane": 1}
    assert not any(
        b"Jane" in data for own in (folder, tmp_path / "o") for data in snapshot(own).values()
    )


def test_several_encoders_are_compared_alone_and_fused(trained, run, stand_in, tmp_path):
    copies = [shutil.copy(stand_in, tmp_path / f"{name}.safetensors") for name in "ab"]
    encoders = [f"timm:test_efficientnet@{path}" for path in copies]
    result = run(call=lesionflow.crossval, workspace=trained.workspace, encoders=encoders, folds=2)
    assert len(result["systems"]) == 3 and len(result["comparisons"]) == 3
    assert all(comparison["within_noise"] for comparison in result["comparisons"])
    assert list(status(trained.workspace)["features"]) == ["whole", "lesion"]


def test_a_network_is_trained_anew_in_each_fold(trained, run):
    settings = {
        "features.whole.learn": "fine-tune",
        "features.whole.pooling": "last",
        "training.max_epochs": 1,
    }
    settings["systems"] = [{"classifier": "head", "features": ["whole"]}]
    result = run(call=lesionflow.crossval, workspace=trained.workspace, folds=2, settings=settings)
    first, second = (
        set(own.contents) for own in all_trained(Workspace(trained.workspace)).values()
    )
    assert first.isdisjoint(second) and len(pd.read_csv(result["predictions"])) == 120


@pytest.mark.parametrize(
    "options, cause",
    [
        (["--folds", 1], "from 2 to 50"),
        (["--by", "ward"], "No table has a column 'ward'"),
        (["--by", "source"], "have 1 values"),
        (["--by", "label", "--folds", 3], "either --folds or --by"),
        (["--slice", "lesion_id"], "has 60 values"),
        (["--set", "systems.0.options.depth=3"], "'depth' is unknown. Allowed: c"),
    ],
)
def test_crossval_refuses_what_it_cannot_do(trained, options, cause):
    assert cause in lesion("crossval", "-w", trained.workspace, *options, ok=False).stderr


def test_evaluate_maps_names_slices_compares_and_writes_a_report(trained, run, tmp_path):
    first = lesionflow.Model(trained.workspace).folder.url
    run(
        workspace=trained.workspace,
        settings={"classifiers.logistic.c": 1e-3, "refer.benign": [KINDS[0]]},
    )
    outside = write_images(tmp_path / "outside", range(100, 145))
    labels = write_labels(
        tmp_path / "theirs.csv", range(100, 145), label=lambda n: ["one", "two", KINDS[2]][n % 3]
    )
    edit(labels, Fitzpatrick=lambda n: 10 if n > 140 else 2 + n % 2, ward=lambda n: "=A&B_1")
    command = ["evaluate", outside, "--labels", labels, "-w", trained.workspace]
    assert "Their labels are" in (said := lesion(*command, ok=False).stderr) and "--map " in said
    assert "no such class" in lesion(*command, "--map", "one=three", ok=False).stderr
    command += ["--map", f"ONE={KINDS[0]}", "--map", f"two={KINDS[1]}", "--against", first]
    command += ["--slice", "Ward", "-o", out := tmp_path / "out"]
    result = as_json(*command)
    assert result["images"] == 45 and len(result["comparisons"]) == 1
    tones = result["slices"]["Fitzpatrick"]
    assert [(name, row["too_small"]) for name, row in tones.items()] == [
        ("2", False),
        ("3", False),
        ("10", True),
    ]
    assert tones["2"]["referral_sensitivity"]["value"] and not tones["10"]["accuracy"]["value"]
    table = pd.read_csv(out / "predictions.csv", dtype={"system": str})
    own = table[table["system"] == result["model"]]
    assert len(table) == 90 and reference.balanced_accuracy_score(
        own["label"], own["prediction"]
    ) == pytest.approx(result["balanced_accuracy"])
    assert json.loads((out / "metrics.json").read_text())["test"] == result["test"]
    assert "too small to judge" in (out / "report.html").read_text()
    assert r"=A\&B\_1" in (out / "tables/slices.tex").read_text()
    assert "'=A&B_1" in (out / "tables/slices.csv").read_text()

    (out / "mine.txt").write_text("mine")
    lesion(*command)
    assert (out / "mine.txt").exists() and len(list(out.glob("checksums.*"))) == 1
    (out / "tables/slices.csv").write_text("edited")
    before = snapshot(out)
    assert "--overwrite" in lesion(*command, ok=False).stderr and snapshot(out) == before
    with pytest.raises(LesionError, match="names a model twice"):
        lesionflow.evaluate(outside, labels, trained.workspace, against=trained.workspace)
