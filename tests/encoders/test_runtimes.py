import json

import numpy as np
import pytest
import timm
import torch

from lesion_core.encoders import convert, loading
from lesion_core.encoders.networks import EncoderModule
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import locate, resolve
from lesion_core.errors import LesionError
from lesion_core.imaging.synthetic import draw
from lesion_core.recipes.encoder_names import TIMM_NAMES
from lesion_core.store.weights import Weights


def pixels(size, count=3):
    return np.stack([draw(at, 50 + at, shape=size)[0] for at in range(count)])


def error(found, expected):
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def runtime_of(encoder):
    return json.loads((loading.converted(encoder) / "runtime.json").read_text())["runtime"]


def test_a_pretrained_network_agrees_with_plain_timm_and_is_loaded_once():
    encoder = Encoder(weights=resolve("mobilenet-v2"), size=(224, 224))
    (runtime,) = loading.load([encoder], [], 2).values()
    network = timm.create_model(TIMM_NAMES["mobilenet-v2"], pretrained=True, num_classes=0).eval()
    mean, std = (np.float32(network.pretrained_cfg[name]) for name in ("mean", "std"))
    images = pixels(encoder.size)
    with torch.no_grad():
        expected = network(
            torch.tensor((images / np.float32(255) - mean) / std).permute(0, 3, 1, 2)
        )
    assert error(runtime(images), expected.numpy()) < 1e-4
    assert runtime_of(encoder) == "openvino"
    assert loading.load([encoder], [], 2)[encoder.key] is runtime


def test_vgg_runs_on_ncnn_with_its_dense_layers(tmp_path):
    """On random weights: converting compares the runtime with torch."""
    weights = Weights(architecture="vgg11", checksum="")
    record = convert.convert(
        Encoder(weights=weights, size=(224, 224), pooling="blocks"), None, tmp_path
    )
    assert record["runtime"] == "ncnn" and record["error"] < 1e-4
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.mark.parametrize(
    ("name", "width"), [("mobilenet-v1", 1024), ("vgg19", 4096), ("densenet121", 1024)]
)
def test_the_fusion_papers_networks_have_its_widths_on_random_weights(name, width):
    encoder = Encoder(weights=Weights(architecture=TIMM_NAMES[name], checksum=""), size=(224, 224))
    assert EncoderModule(encoder, None)(torch.from_numpy(pixels((224, 224), 1))).shape == (1, width)


def test_without_a_runtime_a_network_runs_on_torch(stand_in, tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text("raise ImportError('not on this processor')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    encoder = Encoder(weights=resolve(str(stand_in)), size=(48, 80))
    (runtime,) = loading.load([encoder], [], 1).values()
    expected = EncoderModule(encoder, stand_in)(torch.from_numpy(pixels(encoder.size)))
    assert runtime_of(encoder) == "torch"
    assert error(runtime(pixels(encoder.size)), expected.numpy()) < 1e-4


def test_small_images_go_in_batches_that_change_no_result():
    encoder = Encoder(weights=resolve("mobilenet-v2"), size=(32, 32), pooling="blocks")
    (runtime,) = loading.load([encoder], [], 2).values()
    images = pixels(encoder.size)[[0, 1, 2, 1, 0, 2]]
    assert 'shape="4,32,32,3"' in (loading.converted(encoder) / "model.xml").read_text()
    np.testing.assert_array_equal(runtime(images), np.vstack([runtime(i[None]) for i in images]))


def test_int8_is_close_but_not_the_same():
    exact = Encoder(weights=resolve("mobilenet-v2"), size=(64, 64), pooling="blocks")
    low = Encoder(**exact.model_dump() | {"precision": "int8"})
    runtimes = loading.load([exact, low], [], 1)
    assert 1e-4 < error(*(runtimes[own.key](pixels((64, 64))) for own in (low, exact))) < 0.3


def test_weights_that_cannot_be_had_or_do_not_fit_are_errors(stand_in, tmp_path):
    with pytest.raises(LesionError, match="timm has no network"):
        resolve("timm:no_such_network")
    with pytest.raises(LesionError, match="does not exist"):
        resolve(str(tmp_path / "resnet18.safetensors"))
    with pytest.raises(LesionError, match="missing or damaged"):
        locate(Weights(architecture="resnet18", checksum="0" * 32), [str(tmp_path)])
    with pytest.raises(LesionError, match="do not fit resnet18"):
        EncoderModule(
            Encoder(weights=resolve(f"timm:resnet18@{stand_in}"), size=(64, 64)), stand_in
        )
