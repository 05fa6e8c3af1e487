"""A user's weights files. Every network here is a stand-in with random weights."""

import json

import pytest
import safetensors.torch
import timm
import torch

from lesion_core.encoders import loading
from lesion_core.encoders.config import Overrides
from lesion_core.encoders.networks import EncoderModule, backbone, to_bytes
from lesion_core.encoders.spec import Encoder
from lesion_core.encoders.weights import add_to_cache, locate, resolve
from lesion_core.errors import LesionError
from lesion_core.learning.networks.task import store_weights
from lesion_core.recipes.encoder_names import SMALL_CNN
from lesion_core.store.keys import checksum
from lesion_core.store.weights import Weights, file_name
from lesion_core.store.workspace import Workspace

NAME, SIZE = "test_resnet", (64, 64)
PIXELS = torch.randint(256, (2, *SIZE, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "cache"))


def stand_in_network(name=NAME, seed=0, num_classes=0, **options):
    torch.manual_seed(seed)
    network = timm.create_model(name, num_classes=num_classes, **options).eval()
    for parameter in network.parameters():  # some start as constants, and would hide a bad load
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def save(path, content):
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


def features(weights):
    return EncoderModule(Encoder(weights=weights, size=SIZE), locate(weights))(PIXELS)


def assert_runs_as(weights, network, **inputs):
    inputs = network.pretrained_cfg | inputs
    images = (PIXELS / 255 - torch.tensor(inputs["mean"])) / torch.tensor(inputs["std"])
    network.reset_classifier(0)
    expected = network(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(features(weights), expected, rtol=1e-4, atol=1e-4)


WRAPPERS = {
    "model.safetensors": lambda state: prefixed("model.", state),
    "nested.safetensors": lambda state: prefixed("module.model._orig_mod.backbone.", state),
    "lightning.ckpt": lambda state: {"epoch": 3, "state_dict": prefixed("model.", state)},
    "ema.pt": lambda state: {"ema": {"module": state}, "model": None, "step": torch.tensor(1)},
    "own-key.pth": lambda state: {"model": "resnet", "model_state_dict": state},
    "own-head.pth": lambda state: prefixed("backbone.", state) | {"head.weight": torch.ones(2, 9)},
    "equal-copies.pth": lambda state: {"student": state, "teacher": state},
    "compiled-parts.safetensors": lambda state: {
        name.replace("layer1.", "layer1._orig_mod."): tensor for name, tensor in state.items()
    },
}


@pytest.mark.parametrize("file", WRAPPERS)
def test_wrapped_weights_give_the_networks_features(file, tmp_path):
    network = stand_in_network(num_classes=7)
    path = save(tmp_path / file, WRAPPERS[file](network.state_dict()))
    assert_runs_as(resolve(f"timm:{NAME}@{path}"), network)


def test_a_ckpt_file_can_be_named_alone(tmp_path):
    path = save(tmp_path / f"{NAME}.ckpt", {"state_dict": stand_in_network().state_dict()})
    assert_runs_as(resolve(str(path)), stand_in_network())


def test_a_layout_that_timm_converts_loads_under_a_prefix(tmp_path):
    network = stand_in_network("test_convnext", num_classes=3)
    renames = {"stem.": "downsample_layers.0.", "head.norm.": "norm.", "head.fc.": "head."}
    original = {}
    for name, tensor in network.state_dict().items():
        for stage in range(4):
            name = name.replace(f"stages.{stage}.downsample", f"downsample_layers.{stage}")
        for ours, theirs in (renames | {"blocks.": "", "conv_dw": "dwconv"}).items():
            name = name.replace(ours, theirs)
        original["backbone." + name.replace("mlp.fc", "pwconv")] = tensor
    path = save(tmp_path / "original.pth", {"model": original})
    assert_runs_as(resolve(f"timm:test_convnext@{path}"), network)


def test_weights_for_another_size_than_the_native_one_load(tmp_path):
    name = "mixer_s32_224"
    network = stand_in_network(name, img_size=SIZE)
    path = save(tmp_path / f"{name}.safetensors", network.state_dict())
    assert_runs_as(resolve(str(path)), network)


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("layer2.0.conv1.weight", None, "missing"),
        ("bn1.running_var", None, "missing"),
        ("layer2.0.conv1.weight", torch.ones(3), "of the wrong shape"),
        ("layer2.1.conv1.weight", torch.ones(3), "left over from a larger network"),
    ],
)
def test_a_tensor_at_fault_is_named(prefix, name, tensor, fault, tmp_path):
    state = stand_in_network().state_dict() | {name: tensor}
    state = {key: value for key, value in state.items() if value is not None}
    path = save(tmp_path / f"{NAME}.pth", prefixed(prefix, state))
    with pytest.raises(LesionError, match=f"{path} .* {fault}: {name}"):
        resolve(str(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"other": torch.ones(2)}, "missing: conv1.0.weight"),
        ({"model.conv1.0.weight": torch.ones(16, 3, 3, 3)}, "missing: conv1.1.weight"),
        ({"epoch": 1}, "no tensors"),
        ([], "no tensors"),
    ],
)
def test_a_file_without_the_network_is_refused(content, message, tmp_path):
    with pytest.raises(LesionError, match=message):
        resolve(str(save(tmp_path / f"{NAME}.pth", content)))


def test_two_networks_are_not_guessed_between(tmp_path):
    student, teacher = (stand_in_network(seed=seed).state_dict() for seed in (0, 1))
    path = save(tmp_path / f"{NAME}.pth", {"student": student, "teacher": teacher})
    with pytest.raises(LesionError, match="student, teacher"):
        resolve(str(path))


def test_files_that_timm_loads_whole_keep_their_checksums(tmp_path):
    state, other = (stand_in_network(seed=seed, num_classes=4).state_dict() for seed in (0, 1))
    path = save(tmp_path / f"{NAME}.safetensors", prefixed("module.", state))
    assert resolve(str(path)).checksum == checksum(path.read_bytes())
    path = save(tmp_path / f"{NAME}.pth", {"state_dict": other, "state_dict_ema": state})
    assert resolve(str(path)).checksum == checksum(safetensors.torch.save(state))


@pytest.mark.parametrize("architecture", [NAME, SMALL_CNN, "edges"])
def test_no_network_is_made_from_part_of_its_weights(architecture, tmp_path):
    state = backbone(architecture, SIZE, None).state_dict()
    del state[first := next(iter(state))]
    with pytest.raises(LesionError, match=f"missing: {first}"):
        backbone(architecture, SIZE, save(tmp_path / "part.safetensors", state))


def test_a_pin_whose_file_has_gone_is_checked_from_the_workspaces_copy(tmp_path):
    state, gone = stand_in_network().state_dict(), f"timm:{NAME}@{tmp_path}/gone.pth"

    def resolve_pin(content):
        pin = Weights(architecture=NAME, checksum=checksum(data := to_bytes(content)))
        (tmp_path / file_name(pin)).write_bytes(data)
        return pin, resolve(gone, pin, [str(tmp_path)])

    pin, found = resolve_pin(state)
    assert found == pin
    pin, found = resolve_pin(prefixed("model.", state))
    assert found != pin
    assert_runs_as(found, stand_in_network())
    with pytest.raises(LesionError, match=r"stored copy of .*gone\.pth .* missing: conv1"):
        resolve_pin({"other": torch.ones(2)})


def test_a_model_whose_weights_never_loaded_is_refused():
    weights = add_to_cache(NAME, to_bytes(prefixed("model.", stand_in_network().state_dict())))
    with pytest.raises(LesionError, match=r"missing: conv1.* train it again"):
        loading.require_weights([Encoder(weights=weights, size=SIZE)], [])


def with_config(folder, network, name=NAME, **config):
    (folder / "config.json").write_text(json.dumps({"architecture": name} | config))
    if not (path := folder / "model.safetensors").exists():
        save(path, network.state_dict())
    return str(path)


def test_a_configs_mean_and_std_are_used_and_an_edit_is_noticed(tmp_path):
    network, found = stand_in_network(), []
    for mean in ([0.7, 0.5, 0.6], [0.1, 0.2, 0.3]):
        inputs = {"mean": mean, "std": [0.1, 0.15, 0.2]}
        path = with_config(tmp_path, network, pretrained_cfg=inputs | {"tag": "mine"})
        found.append(resolve(path, found[-1] if found else None))
        assert_runs_as(found[-1], network, **inputs)
        assert resolve(f"timm:{NAME}@{path}") == found[-1]
    assert found[0] != found[1]
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "config.json").unlink()
    assert resolve(path, found[1]) == found[1]


@pytest.mark.parametrize(
    ("name", "options", "config"),
    [
        (NAME, {"act_layer": "gelu"}, {"model_args": {"act_layer": "gelu"}}),
        (NAME, {"global_pool": "max"}, {"global_pool": "max"}),
        ("test_vit", {"global_pool": "avg", "img_size": 64}, {"global_pool": "avg"}),
    ],
)
def test_a_configs_settings_of_the_network_are_used(name, options, config, tmp_path):
    network = stand_in_network(name, **options)
    weights = resolve(with_config(tmp_path, network, name, **config))
    inputs = network.pretrained_cfg
    images = (PIXELS / 255 - torch.tensor(inputs["mean"])) / torch.tensor(inputs["std"])
    expected = network(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(features(weights), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [NAME, "test_vit", "test_efficientnet"])
def test_a_config_that_repeats_timms_values_changes_no_key(name, tmp_path):
    network = stand_in_network(name, num_classes=5, drop_path_rate=0.1)
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    path = tmp_path / "model.safetensors"
    assert resolve(str(path)).checksum == checksum(path.read_bytes())


def test_another_networks_config_is_not_used(tmp_path, caplog):
    path = with_config(tmp_path, stand_in_network(), "resnet50", mean=[0, 0, 0])
    assert_runs_as(resolve(f"timm:{NAME}@{path}"), stand_in_network())
    assert "it describes resnet50" in caplog.text


@pytest.mark.parametrize(
    "config", [{"std": [1, 0, 1]}, {"mean": [1]}, {"model_args": {"checkpoint_path": "x.pth"}}]
)
def test_an_unusable_config_is_an_error(config, tmp_path):
    with pytest.raises(LesionError, match=f"config.json cannot be used .{next(iter(config))}"):
        resolve(with_config(tmp_path, stand_in_network(), **config))


def test_a_config_goes_with_a_fine_tuned_network_to_another_machine(tmp_path, monkeypatch):
    inputs = {"mean": (0.7, 0.5, 0.6), "std": (0.1, 0.15, 0.2)}
    start = resolve(with_config(tmp_path, stand_in_network(), pretrained_cfg=inputs))
    network = backbone(NAME, SIZE, locate(start)).eval()
    network.load_state_dict(stand_in_network(seed=1).state_dict())
    tuned = store_weights(workspace := Workspace(tmp_path / "w", create=True), NAME, network)
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "other cache"))
    assert Overrides.stored_in(locate(tuned, [workspace.weights.url])) == Overrides(**inputs)
    assert_runs_as(tuned, stand_in_network(seed=1), **inputs)
