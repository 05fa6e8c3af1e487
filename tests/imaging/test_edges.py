import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from lesion_core.errors import LesionError
from lesion_core.imaging.edges import SIZE, EdgeNetwork, fit_edges
from lesion_core.imaging.synthetic import draw

IMAGES, MASKS = map(
    np.stack, zip(*(draw(i % 4, i, shape=(SIZE, SIZE)) for i in range(20)), strict=True)
)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Random weights in the real layout, with their normalisation settled on the test images."""
    torch.manual_seed(0)
    model = timm.create_model("mobilenetv2_100", bn_momentum=1.0, num_classes=0)
    with torch.no_grad():
        model((tensor(IMAGES[:8]) - 0.45) / 0.225)
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(model.state_dict(), path)
    return path


def tensor(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def fit(count, backbone, epochs=1, seed=0):
    return fit_edges(
        IMAGES[:count], MASKS[:count], backbone=backbone, epochs=epochs, seed=seed, device="cpu"
    )


def test_learns_to_outline_unseen_lesions_and_survives_saving(backbone, tmp_path):
    learned = fit(16, backbone, epochs=8)
    save_file(learned.state_dict(), tmp_path / "edges.safetensors")
    network = EdgeNetwork().eval()
    network.load_state_dict(learned.state_dict())
    with torch.no_grad():
        probability = network(tensor(IMAGES[16:])).numpy()
    assert probability.shape == (4, SIZE * SIZE)
    assert probability.min() >= 0 and probability.max() <= 1
    found, truth = probability > 0.5, MASKS[16:].reshape(4, -1)
    assert (found & truth).sum() / (found | truth).sum() > 0.7


def test_the_seed_decides_the_weights(backbone):
    first, again, other = (fit(3, backbone, seed=seed).context.weight for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_other_weights_are_refused(tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(LesionError, match="MobileNetV2"):
        fit(2, tmp_path / "other.safetensors")


def test_no_masks_are_refused(backbone):
    with pytest.raises(LesionError, match="no masks"):
        fit(0, backbone)
