"""ISIC's own scorer accepts our files, and agrees with our figures."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import jpeg, write_labels
from PIL import Image

from lesion_core.imaging.synthetic import draw
from lesion_core.recipes.diagnoses import ISIC_CLASSES
from lesion_core.use.evaluation import evaluate
from lesion_core.use.prediction import predict
from lesion_core.use.segmentation import segment

scoring = pytest.importorskip("isic_challenge_scoring", reason="its install needs a C compiler")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def names_that_the_scorer_still_uses(monkeypatch):
    monkeypatch.setattr(pd.DataFrame, "applymap", pd.DataFrame.map, raising=False)
    monkeypatch.setattr(np, "trapz", np.trapezoid, raising=False)


def test_predictions(trained, run, tmp_path):
    write_labels(trained.labels, range(60), 2, lambda number: ISIC_CLASSES[number % 8])
    run(workspace=trained.workspace)
    (images := tmp_path / "new").mkdir()
    names = {f"ISIC_{number:07d}": number for number in range(120, 153)}
    for name, number in names.items():
        (images / f"{name}.jpg").write_bytes(jpeg(number))
    # The scorer needs an image in every column. Ours has no figure for UNK, where it scores 0.
    truth = pd.DataFrame(np.eye(9)[[*np.arange(32) % 8, 8]], names, [*ISIC_CLASSES, "UNK"])
    truth.rename_axis("image").to_csv(table := tmp_path / "truth.csv")
    ours = evaluate(images, table, trained.workspace)
    file = io.StringIO(predict(images, trained.workspace).csv(isic=True).decode())
    with table.open() as stream:
        metric = scoring.ClassificationMetric.BALANCED_ACCURACY
        theirs = scoring.ClassificationScore.from_stream(stream, file, metric)
    assert 0 < ours["balanced_accuracy"] < 1
    assert theirs.overall == pytest.approx(ours["balanced_accuracy"] * 8 / 9)
    assert theirs.per_category["auc"][:8].mean() == pytest.approx(
        ours["test"]["auc"]["value"], abs=0.03
    )


def test_masks(tmp_path):
    for name in ("images", "truth"):
        (tmp_path / name).mkdir()
    masks = {}
    for number in range(4):
        image, masks[f"ISIC_000000{number}"] = draw(0, number, shape=(600, 800))
        Image.fromarray(image).save(tmp_path / f"images/ISIC_000000{number}.jpg")
    segment(tmp_path / "images", tmp_path / "ours")
    overlaps = []
    for name, mask in masks.items():
        Image.fromarray(mask * np.uint8(255)).save(tmp_path / f"truth/{name}_segmentation.png")
        found = np.asarray(Image.open(tmp_path / f"ours/{name}_segmentation.png")) > 0
        overlaps.append((found & mask).sum() / (found | mask).sum())
    theirs = scoring.SegmentationScore.from_dir(tmp_path / "truth", tmp_path / "ours")
    assert theirs.macro_average["jaccard"] == pytest.approx(np.mean(overlaps))
    assert np.mean(overlaps) > 0.7
