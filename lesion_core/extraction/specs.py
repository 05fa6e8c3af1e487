"""From a recipe's settings to exact specs, with the learned stages that the workspace has."""

from collections.abc import Mapping
from typing import Any

from lesion_core.encoders.spec import Encoder, Extraction, FeatureSpec, OutlineSpec, ViewSpec
from lesion_core.recipes.imaging import EDGE_SIZE
from lesion_core.recipes.schema import Recipe
from lesion_core.store.keys import key_of
from lesion_core.store.packing import unpack
from lesion_core.store.weights import Weights
from lesion_core.store.workspace import Workspace

LESSON_VERSION = 1
EDGE_BACKBONE = "mobilenet-v2"


class Specs:
    """A learned stage's key leaves out the data, which pins it while images are added.

    `apart` names the networks of a paper's protocol or a refit, which the figures must not use.
    """

    def __init__(
        self, workspace: Workspace, recipe: Recipe, weights: Mapping[str, Weights], masks: bool
    ) -> None:
        self.workspace, self.recipe, self.weights = workspace, recipe, weights
        self.learns_edges = masks and recipe.segment

    def lesson(self, key: str) -> dict[str, Any] | None:
        data = self.workspace.artifact("lessons", key)
        return None if data is None else unpack(data)

    def edges_key(self) -> str:
        recipe = self.recipe
        settings = recipe.imaging.size, recipe.segmentation.edge_epochs, recipe.training.seed
        return key_of(LESSON_VERSION, self.weights[EDGE_BACKBONE], settings, recipe.split)

    def network_key(self, name: str, apart: str | None = None) -> str:
        recipe, features, view = self.recipe, self.recipe.features[name], self.view(name)
        start = self.weights.get(features.encoder, features.encoder), features.learn, features.size
        tree = recipe.classes, [(step.branches, step.resample) for step in recipe.steps]
        how = recipe.split, recipe.training, recipe.balance, features.learning_rate
        return key_of(LESSON_VERSION, start, view and view.key, tree, how, apart)

    def outline(self) -> OutlineSpec | None:
        """None if the recipe does not segment, or its edge network is yet to be learned."""
        edges = None
        if self.learns_edges:
            if (lesson := self.lesson(self.edges_key())) is None:
                return None
            edges = Encoder(weights=lesson["steps"][0]["weights"], size=(EDGE_SIZE, EDGE_SIZE))
        if not self.recipe.segment:
            return None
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

    def features(self, apart: str | None = None) -> dict[str, list[FeatureSpec]]:
        """The sets that can be computed now. A learned one has a spec for each step of the tree."""
        found = {}
        for name, features in self.recipe.features.items():
            if (view := self.view(name)) is None:
                continue
            if features.learn == "frozen":
                networks = [self.weights[features.encoder]]
            elif lesson := self.lesson(self.network_key(name, apart)):
                networks = [step["weights"] for step in lesson["steps"]]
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
        return [spec.key for own in self.features().values() for spec in own]

    def extraction(self) -> Extraction:
        """What is computed for every image."""
        specs = [spec for own in self._kept().values() for spec in own]
        return Extraction.of(specs, self.outline())

    def columns(self) -> dict[str, str]:
        """The key of each set of features, by the name that exports give it."""
        return {
            name if len(specs) == 1 else f"{name}-step{at + 1}": spec.key
            for name, specs in self._kept().items()
            for at, spec in enumerate(specs)
        }

    def _kept(self) -> dict[str, list[FeatureSpec]]:
        return {name: own for name, own in self.features().items() if name in self.recipe.kept}
