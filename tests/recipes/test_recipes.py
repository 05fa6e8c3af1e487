import re

import pytest
from helpers import as_json, lesion

from lesion_core.errors import LesionError
from lesion_core.recipes.loading import BUILT_IN, Changes, parse_recipe, read_recipe


def changed(name, **changes):
    return parse_recipe(Changes(name, **changes).apply(None))


def test_the_papers_have_all_their_systems():
    fusion, two_step = changed("fusion-2024"), changed("two-step-2024")
    assert (len(fusion.systems), len(two_step.systems)) == (15, 20)
    widths = {
        sum(fusion.features[name].reduce.size for name in own.features)
        for own in fusion.systems[3:]
    }
    assert widths == {724, 694, 921, 1418, 1615, 1645}
    assert two_step.class_of["bkl"] == "seborrheic-keratosis"


def test_a_swap_renames_what_it_changes_and_can_be_repeated():
    once = Changes("fusion-2024", swaps={"vgg19": "vgg16"}).apply(None)
    recipe = parse_recipe(Changes(swaps={"vgg19": "vgg16"}).apply(once))
    assert "vgg19" not in " ".join(system.title for system in recipe.systems)
    assert recipe.features["vgg16-tuned"].encoder == "vgg16"
    assert recipe.swapped == {"vgg19": "vgg16"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_encoders_replace_those_of_any_recipe(name):
    recipe = changed(name, encoders=["vgg16", "timm:resnet18.a1_in1k"])
    assert list(recipe.features) == ["vgg16", "resnet18.a1_in1k"]
    assert all(len(recipe.features_of(system)) == 2 for system in recipe.systems)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("training.epochs", 3, "training.epochs: unknown key. Allowed: max_epochs, patience"),
        ("features.vgg16.reduce.k", 3, "features.vgg16.reduce.k: unknown key. Allowed: method"),
        ("systems.1.reduce.k", 3, "systems.1.reduce.k: unknown key. Allowed: method"),
        ("defaults.view", "side", "view: Input should be 'whole', 'crop' or 'masked', not 'side'"),
        (
            "systems.0.classifier",
            "rf",
            "systems.0.classifier: 'rf' is not a classifier. Allowed: logistic",
        ),
        ("systems.0.features", ["x"], "systems.0.features: 'x' is unknown. Allowed: small-cnn"),
        (
            "features.vgg16.encoder",
            "vgg",
            "features.vgg16.encoder: 'vgg' is not an encoder. Allowed",
        ),
        ("steps.0.branches.other", ["melanoma"], "steps.0.branches: must divide exactly one of"),
        ("split.test", 0.99, "split: test and validation must add up to less than 1"),
        ("systems.99.name", "x", "--set systems.99.name: the recipe has no such setting"),
    ],
)
def test_a_mistake_names_its_key_and_what_is_allowed(key, value, message):
    with pytest.raises(LesionError, match=re.escape(message)):
        changed("two-step-2024", settings={key: value})


def test_a_printed_recipe_is_the_same_recipe(tmp_path):
    assert [own["name"] for own in as_json("recipes")["recipes"]] == list(BUILT_IN)
    (file := tmp_path / "fusion-2024.toml").write_text(lesion("recipes", "fusion-2024").stdout)
    assert read_recipe(str(file)) == read_recipe("fusion-2024")


def test_a_recipe_can_start_from_the_features_of_another():
    best, default = (parse_recipe(read_recipe(name)).features for name in ("best", "default"))
    assert list(best.items())[:2] == list(default.items())
    assert [features.pooling for features in best.values()][2:] == ["last", "last"]
