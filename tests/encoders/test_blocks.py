"""`blocks` pooling, on stand-in networks with random weights."""

import pytest
import torch

from lesion_core.encoders.blocks import declared_layouts
from lesion_core.encoders.config import Overrides
from lesion_core.encoders.networks import EncoderModule, block_layouts, create
from lesion_core.encoders.spec import Encoder, FeatureSpec, ViewSpec
from lesion_core.errors import LesionError
from lesion_core.recipes.imaging import Imaging
from lesion_core.store.keys import key_of
from lesion_core.store.weights import Weights


def encoder(name, side=224, **options):
    weights = Weights(architecture=name, checksum="")
    return Encoder(**{"weights": weights, "size": (side, side), "pooling": "blocks"} | options)


def first_key(encoder):
    """As version 0.1 derived it."""
    return key_of(1, encoder.model_dump(mode="json", exclude={"legacy_blocks"}))


@pytest.mark.parametrize(
    ("name", "side", "block", "split"),
    [
        # Its first stage has the channels first, and the others have them last.
        ("tiny_vit_5m_224", 64, "stages.1.blocks.0", lambda out: ([], out.flatten(1, 2))),
        ("tiny_vit_5m_224", 64, "stages.0.blocks.0", lambda out: ([], out.flatten(2).mT)),
        ("coat_lite_tiny", 64, "serial_blocks1.0", lambda out: ([out[:, 0]], out[:, 1:])),
        ("xcit_nano_12_p16_224", 64, "blocks.0", lambda out: ([], out)),
        ("test_vit", 64, "blocks.0", lambda out: ([out[:, 0]], out[:, 1:])),
    ],
)
def test_a_block_gives_each_channels_mean_and_spread(name, side, block, split):
    module, outputs = EncoderModule(encoder(name, side), None), []
    hooked = module.pooled.network.get_submodule(block)
    hooked.register_forward_hook(lambda _block, _inputs, out: outputs.append(out.clone()))
    pieces = module.pooled(torch.randn(2, 3, side, side))
    class_token, patches = split(outputs[0])
    expected = [*class_token, patches.mean(1), patches.std(1, correction=0)]
    start = len(expected) * list(block_layouts(name, Overrides())).index(block)
    torch.testing.assert_close(list(pieces[start : start + len(expected)]), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("mobilenetv2_100", "densenet121", "vgg11", "convnext_atto", "levit_128s", "pvt_v2_b0"),
        *("efficientformer_l1", "davit_tiny", "swin_tiny_patch4_window7_224"),
        "vit_small_patch14_reg4_dinov2",
        *("tiny_vit_21m_384", "coat_lite_tiny", "cait_xxs24_224", "convit_tiny", "gcvit_xxtiny"),
        *("crossvit_9_240", "swinv2_cr_tiny_224", "volo_d1_224", "xcit_nano_12_p16_224"),
    ],
)
def test_keys_change_for_just_the_networks_that_misstate_their_layout(name):
    with torch.device("meta"):
        declared = declared_layouts(create(name, None, Overrides()))
    was_right = declared == block_layouts(name, Overrides())
    assert (encoder(name).key == first_key(encoder(name))) == was_right
    assert encoder(name, pooling="last").key == first_key(encoder(name, pooling="last"))


@pytest.mark.parametrize("name", ["pit_ti_224", "coat_tiny", "selecsls42"])
def test_blocks_that_cannot_be_read_are_refused(name):
    with pytest.raises(LesionError, match=f'{name} does not allow pooling = "blocks"'):
        block_layouts(name, Overrides())


def test_a_stored_model_goes_on_getting_the_features_that_it_learned_from():
    view = ViewSpec(kind="whole", enhanced=False, imaging=Imaging(), outline=None)
    spec = FeatureSpec(view=view, encoder=encoder("coat_lite_tiny", 64))
    card = spec.model_dump(mode="json")
    assert FeatureSpec.model_validate(card) == spec
    del card["encoder"]["legacy_blocks"]
    old = FeatureSpec.model_validate(card).encoder
    assert old.key == first_key(old) != spec.encoder.key
    assert Encoder.model_validate_json(old.model_dump_json()) == old
    module = EncoderModule(old, None)
    assert module(torch.zeros(1, 64, 64, 3)).shape == (1, module.pooled.network.num_features)
