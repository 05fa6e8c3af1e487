"""The files in tests/formats were written by the first release, and must never be written again."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, extract_here, lesion, snapshot

import lesion_flows
from lesion_core.catalog.identity import group_key
from lesion_core.pipeline.plan import begin
from lesion_core.pipeline.request import Request
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.pipeline.upkeep.status import status
from lesion_core.pipeline.upkeep.verify import verify
from lesion_core.store.folder import Folder
from lesion_core.store.workspace import Workspace
from lesion_core.use.export import Features
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict
from lesion_core.use.segmentation import segment

CLASSES = ["NV", "BCC", "superficial spreading melanoma"]
LINKS = [[f"lesion:{40_000 + number}/1"] for number in range(18)]


@pytest.fixture
def clinic(tmp_path):
    """18 synthetic lesions under record numbers, with an unforeseen class. One is in Adobe RGB."""
    return shutil.copytree(ROOT / "tests/formats/1-clinic", tmp_path / "clinic")


def holds_ids(folder):
    return any(
        group_key(link).encode() in data for data in snapshot(folder).values() for (link,) in LINKS
    )


@pytest.mark.parametrize("migrated", [False, True])
def test_format_1_opens_whole(tmp_path, migrated):
    shutil.copytree(ROOT / "tests/formats/1", top := tmp_path / "1")
    if migrated:
        assert extract_here(top / "workspace")["computed"] == 0
    before = snapshot(top)
    assert verify(top / "workspace")["ok"]
    assert status(top / "workspace")["format"] == 1 + migrated
    features = Features(top / "workspace")
    expected = json.loads((top / "expected.json").read_text())
    assert features.rows["split"].tolist() == expected["split"]
    np.testing.assert_allclose(features.numpy().sum(1), expected["sums"], rtol=1e-5)
    (model,) = (top / "workspace/models").iterdir()
    columns = predict(top / "images", model).columns()
    for name, values in expected["probabilities"].items():
        np.testing.assert_allclose(columns[name], values, atol=0.02)
    assert snapshot(top) == before


def test_an_old_model_refers_an_unforeseen_class_and_still_knows_its_lesions(clinic, tmp_path):
    (model,) = (clinic / "workspace/models").iterdir()
    alone = shutil.copytree(model, tmp_path / "model")
    released = pd.read_csv(clinic / "predictions.csv")[:17]
    assert holds_ids(model) and not released["refer"][released["prediction"] == CLASSES[2]].any()
    collect_garbage(clinic / "workspace")
    assert not holds_ids(model) and verify(clinic / "workspace")["ok"]
    for location in (alone, model, clinic / "workspace"):
        table = pd.DataFrame(predict(clinic / "images", location).columns())[:17]
        np.testing.assert_allclose(table[CLASSES], released[CLASSES], atol=0.02)
        assert table["refer"][table["prediction"] != "NV"].all()
        assert table["seen"].tolist() == released["seen"].tolist()
    assert not table["poor_quality"].any()
    for location in (alone, model):
        seen = Model(location).seen.has_seen(["another picture"] * 17, LINKS[:17])
        assert seen.tolist() == released["seen"].tolist()


def test_migration_computes_only_the_image_that_was_decoded_wrongly(clinic, run):
    workspace = clinic / "workspace"
    before = Features(workspace)
    values = before.numpy()
    for path in (workspace, *snapshot(workspace)):
        path.chmod(0o775)
    result = run(workspace=workspace)
    assert (result["computed"], result["referred_classes"]) == (1, CLASSES[1:])
    after = Features(workspace)
    assert (after.numpy() != values).any(1).tolist() == [False] * 17 + [True]
    assert after.rows.equals(before.rows) and len(status(workspace)["models"]) == 2
    assert not [path for path in (workspace, *workspace.rglob("*")) if path.stat().st_mode & 0o7]
    assert lesion_flows.run(workspace=workspace)["computed"] == 0


def test_images_that_are_away_during_the_migration_are_examined_later(clinic):
    away = (clinic / "images").rename(clinic / "away")
    plan = begin(Workspace(clinic / "workspace"), Request("train"))
    assert not plan.extraction.items and not holds_ids(clinic / "workspace/models")
    away.rename(clinic / "images")
    assert extract_here(clinic / "workspace")["computed"] == 1


def test_a_migration_that_is_cut_short_anywhere_is_finished_by_the_next(clinic, tmp_path):
    class Cut(BaseException):
        pass

    def cut_after(count, call):
        def counted(*arguments, **options):
            count[0] -= 1
            if count[0] < 0:
                raise Cut
            return call(*arguments, **options)

        return counted

    for step in range(1000):
        workspace = shutil.copytree(clinic, tmp_path / str(step)) / "workspace"
        left = [step]
        with pytest.MonkeyPatch.context() as patch, suppress(Cut):
            for name in ("write", "remove"):
                patch.setattr(Folder, name, cut_after(left, getattr(Folder, name)))
            begin(Workspace(workspace), Request("extract"))
        (model,) = (workspace / "models").iterdir()
        assert Model(model).seen.has_seen([""] * 18, LINKS).sum() == 15
        assert extract_here(workspace)["computed"] == 1
        assert not holds_ids(model) and verify(workspace)["ok"]
        if left[0] >= 0:
            break
    assert step > 20


def test_the_releases_outputs_can_be_written_again(clinic):
    workspace = clinic / "workspace"
    lesion("predict", clinic / "images", "-w", workspace, "-o", clinic / "predictions.csv")
    for name in ("features.parquet", "features.zarr"):
        Features(workspace).export(clinic / name)
    assert segment(clinic / "images/img000_0.jpg", clinic / "masks", roi=True)["images"] == 1
