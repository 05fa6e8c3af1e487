"""From a recipe's settings to exact specs, with the trained networks that the workspace has."""

from collections.abc import Mapping

from lesion_core.encoders.spec import Encoder, Extraction, FeatureSpec, OutlineSpec, ViewSpec
from lesion_core.extraction.trained import read_trained
from lesion_core.recipes.imaging import EDGE_SIZE
from lesion_core.recipes.schema import Recipe
from lesion_core.store.keys import key_of
from lesion_core.store.weights import Weights
from lesion_core.store.workspace import Workspace

TRAINING_VERSION = 1
EDGE_BACKBONE = "mobilenet-v2"


class Specs:
    """The specs of a recipe in one workspace.

    A trained network's key leaves out its training data, so it stays pinned while images are added.
    A `namespace` keeps the networks of a paper's protocol or a refit from the leak-free figures.
    """

    def __init__(
        self, workspace: Workspace, recipe: Recipe, weights: Mapping[str, Weights], masks: bool
    ) -> None:
        self.workspace, self.recipe, self.weights = workspace, recipe, weights
        self.trains_edges = masks and recipe.segment

    def edges_key(self) -> str:
        recipe = self.recipe
        settings = recipe.imaging.size, recipe.segmentation.edge_epochs, recipe.training.seed
        return key_of(TRAINING_VERSION, self.weights[EDGE_BACKBONE], settings, recipe.split)

    def network_key(self, name: str, namespace: str | None = None) -> str:
        recipe, features, view = self.recipe, self.recipe.features[name], self.view(name)
        start = self.weights.get(features.encoder, features.encoder), features.learn, features.size
        tree = recipe.classes, [(step.branches, step.resample) for step in recipe.steps]
        how = recipe.split, recipe.training, recipe.balance, features.learning_rate
        return key_of(TRAINING_VERSION, start, view and view.key, tree, how, namespace)

    def outline(self) -> OutlineSpec | None:
        """None if the recipe does not segment, or its edge network is yet to be trained."""
        trained = read_trained(self.workspace, self.edges_key()) if self.trains_edges else None
        if not self.recipe.segment or (self.trains_edges and trained is None):
            return None
        edges = (
            Encoder(weights=trained.networks[0].weights, size=(EDGE_SIZE,) * 2) if trained else None
        )
        size, settings = self.recipe.imaging.size, self.recipe.segmentation
        return OutlineSpec(size=size, segmentation=settings, edges=edges)

    def view(self, name: str) -> ViewSpec | None:
        features = self.recipe.features[name]
        outline = None if features.view == "whole" else self.outline()
        if features.view != "whole" and outline is None:
            return None
        imaging = self.recipe.imaging
        return ViewSpec(
            kind=features.view, enhanced=features.enhanced, imaging=imaging, outline=outline
        )

    def features(self, namespace: str | None = None) -> dict[str, list[FeatureSpec]]:
        """The sets that can be computed now. A learned one has a spec for each step of the tree."""
        found = {}
        for name, features in self.recipe.features.items():
            if (view := self.view(name)) is None:
                continue
            if features.learn == "frozen":
                networks = [self.weights[features.encoder]]
            elif trained := read_trained(self.workspace, self.network_key(name, namespace)):
                networks = [network.weights for network in trained.networks]
            else:
                continue
            shared = features.model_dump(include={"size", "pooling"})
            found[name] = [
                FeatureSpec(
                    view=view,
                    encoder=Encoder(weights=weights, precision=self.recipe.precision, **shared),
                    flips=features.flips,
                )
                for weights in networks
            ]
        return found

    def feature_keys(self) -> list[str]:
        return [spec.key for specs in self.features().values() for spec in specs]

    def extraction(self) -> Extraction:
        """What is computed for every image."""
        kept = [spec for specs in self._kept().values() for spec in specs]
        return Extraction.of(kept, self.outline())

    def columns(self) -> dict[str, str]:
        """The key of each set of features, by the name that exports give it."""
        return {
            name if len(specs) == 1 else f"{name}-step{step + 1}": spec.key
            for name, specs in self._kept().items()
            for step, spec in enumerate(specs)
        }

    def _kept(self) -> dict[str, list[FeatureSpec]]:
        return {
            name: specs
            for name, specs in self.features().items()
            if name in self.recipe.stored_features
        }
