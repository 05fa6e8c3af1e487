import logging

import pytest
from helpers import KINDS, extract_here, plan_for, write_images, write_labels
from PIL import Image
from safetensors.numpy import load_file

from lesion_core.encoders.weights import locate
from lesion_core.extraction.trained import read_trained
from lesion_core.imaging.synthetic import draw
from lesion_core.learning.networks.training import train_networks
from lesion_core.pipeline.upkeep.gc import collect_garbage
from lesion_core.use.export import Features
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict
from lesion_core.use.segmentation import segment

TUNED = {
    "features.tuned": {"learn": "fine-tune", "pooling": "last"},
    "systems": [{"classifier": name, "features": ["tuned"]} for name in ("head", "logistic")],
    "training": {"max_epochs": 3, "learning_rate": 0.003, "batch_size": 8},
}


def test_a_learned_network_is_pinned_until_asked_or_until_it_would_leak(trained, run):
    def weights():
        return plan_for(trained.workspace).snapshot.specs.columns()["tuned"]

    assert run(workspace=trained.workspace, settings=TUNED)["computed"] == 126
    first = weights()
    write_images(trained.images, [63], views=2)
    write_labels(trained.labels, range(64), views=2)
    assert (run(workspace=trained.workspace)["computed"], weights()) == (2, first)
    assert run(workspace=trained.workspace, relearn=True)["computed"] == 128
    second = weights()
    rows = Features(trained.workspace).rows
    trained_on = rows["image"][rows["split"] == "train"].iloc[0]
    (own_split := trained.labels.with_name("split.csv")).write_text(
        f"image,split\n{trained_on},test"
    )
    run(workspace=trained.workspace, metadata=own_split)
    assert len({first, second, weights()}) == 3


def test_a_set_that_only_its_head_reads_skips_the_training_images(trained, run):
    result = run(workspace=trained.workspace, settings=TUNED | {"systems": TUNED["systems"][:1]})
    features = Features(trained.workspace)
    assert result["computed"] == features.rows["split"].isin(["validation", "test"]).sum()
    assert (features.names, len(features.rows)) == (["whole", "lesion"], 126)
    assert len(predict(trained.images, trained.workspace).ids) == 126
    collect_garbage(trained.workspace)
    assert run(workspace=trained.workspace, settings={"refer.sensitivity": 0.9})["computed"] == 0


class Interrupt(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("tuned: epoch 2"):
            raise KeyboardInterrupt


def test_training_resumes_from_its_checkpoint_to_the_same_weights(trained, caplog):
    caplog.set_level(logging.INFO, "lesion_core")
    plan = plan_for(trained.workspace, goal="run", settings=TUNED)
    (task,) = plan.study.network_tasks(relearn=False)
    train_networks(task)
    whole = read_trained(plan.snapshot.workspace, task.key).networks[0].weights
    logger = logging.getLogger("lesion_core.learning.networks.finetune")
    logger.addHandler(interrupt := Interrupt())
    with pytest.raises(KeyboardInterrupt):
        train_networks(task)
    logger.removeHandler(interrupt)
    caplog.clear()
    train_networks(task)
    assert "resuming after epoch 1" in caplog.text and "epoch 1 of" not in caplog.text
    assert read_trained(plan.snapshot.workspace, task.key).networks[0].weights == whole


def test_frozen_blocks_keep_their_weights(trained, stand_in):
    settings = TUNED | {"training": {"max_epochs": 1, "freeze": 0.5, "even": 0.5, "augment": True}}
    plan = plan_for(trained.workspace, goal="run", settings=settings)
    (task,) = plan.study.network_tasks(relearn=False)
    train_networks(task)
    tuned = locate(read_trained(plan.snapshot.workspace, task.key).networks[0].weights)
    before, after = load_file(stand_in), load_file(tuned)
    names = ["conv_stem", "blocks.1.0.conv_pwl", "blocks.4.0.conv_dw", "blocks.4.0.conv_pwl"]
    same = [(before[f"{name}.weight"] == after[f"{name}.weight"]).all() for name in names]
    assert same == [True, True, True, False]


def test_the_two_step_recipe_runs_all_its_systems_under_both_protocols(tmp_path, stand_in, run):
    """The stand-in takes the place of each pretrained network."""
    images = write_images(tmp_path / "images", range(48))
    names = ["nevus", "melanoma", "seborrheic keratosis"]
    labels = write_labels(
        tmp_path / "labels.csv", range(48), label=lambda n: "BCC" if n == 47 else names[n % 3]
    )
    settings = {
        f"features.{name}.encoder": str(stand_in) for name in ("vgg16", "resnet50", "densenet121")
    }
    settings |= {"training.max_epochs": 1, "training.folds": 2, "balance.max_rows": 24}
    settings |= {"paper.compare": True, "features.small-cnn.size": 32}
    result = run(
        images, labels=labels, workspace=tmp_path / "w", recipe="two-step-2024", settings=settings
    )
    assert len(result["systems"]) == 20
    assert all("paper_protocol_with_leaks" in system for system in result["systems"])
    assert any("no such class: {'BCC': 1}" in note for note in result["notes"])
    columns = predict(images, tmp_path / "w").columns()
    assert list(columns)[2:6] == ["benign", "melanoma", "seborrheic-keratosis", "refer"]


def test_masks_of_training_lesions_alone_teach_the_edges(trained, run, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    for row in Features(trained.workspace).rows.itertuples():
        number, view = map(int, row.image[3:].split("_"))
        path = masks / f"{row.image}_segmentation.png"
        if row.split == "train":
            Image.fromarray(draw(number % 3, number, view=view, shape=(96, 128))[1]).save(path)
        else:
            path.write_text("reading this would fail the run")
    result = run(workspace=trained.workspace, masks=masks, settings={"segmentation.edge_epochs": 1})
    assert result["computed"] == 126
    masks.rename(tmp_path / "gone")
    new = write_images(tmp_path / "new", range(200, 203))
    assert set(predict(new, result["model"]).columns()["prediction"]) <= set(KINDS)
    assert segment(new, tmp_path / "out", trained.workspace)["images"] == 3
    assert extract_here(trained.workspace, new)["computed"] == 3


def test_a_refit_learns_its_networks_again_on_everything(trained, run):
    settings = TUNED | {"refit": True, "training": {"max_epochs": 1}}
    refit = Model(run(workspace=trained.workspace, settings=settings)["model"])
    evaluated = Model(trained.workspace / "models" / refit.card.refit_of)
    assert refit.extraction.features[-1].key != evaluated.extraction.features[-1].key
    assert predict(trained.images, refit.folder.url).seen.sum() == 120
