"""Training one system: reduce, fuse and classify at each step, with every fit cached by key."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib import metadata
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from lesion_core.extraction.tables import encoder_milliseconds
from lesion_core.extraction.trained import TrainedNetwork
from lesion_core.learning import balance
from lesion_core.learning.dataset import Dataset, held_back, stored_rows, with_targets
from lesion_core.learning.fitted import (
    AnyClassifier,
    DenseLayers,
    FittedStep,
    FittedSystem,
    Input,
    class_scores,
    fuse,
)
from lesion_core.learning.hierarchy import Scorer, fit_steps, folds
from lesion_core.learning.reducers import MAX_ROWS
from lesion_core.learning.reductions import TRAIN_VERSION, Reduction, reduced, reducer_of
from lesion_core.recipes.schema import Recipe, System
from lesion_core.store.keys import key_of
from lesion_core.store.packing import pack, unpack
from lesion_core.store.results import ResultSet, Row
from lesion_core.store.workspace import Workspace

_SCORES = "scores"


@dataclass(frozen=True)
class Experiment:
    """A recipe on a dataset. `keys` and `networks` give, for each named set of features, an entry
    for each step of the tree."""

    workspace: str
    recipe: Recipe
    dataset: Dataset
    keys: dict[str, list[str]]
    networks: dict[str, list[TrainedNetwork]]

    @cached_property
    def rows(self) -> list[Row]:
        """Every image's plain view, and the augmented views of training images."""
        train = self.dataset.part("train")
        views = balance.with_views(train, balance.factors(train, self.recipe.balance))
        return list(dict.fromkeys(stored_rows(self.dataset.rows) + stored_rows(views)))

    @property
    def systems(self) -> list[System]:
        """Those that are fitted. An ensemble only averages others."""
        return [system for system in self.recipe.systems if system.classifier != "ensemble"]

    @cached_property
    def inner(self) -> list["Experiment"]:
        """The folds that the system is chosen and calibrated on."""
        return [
            replace(self, dataset=d) for d in self.dataset.inner_folds(self.recipe.training.seed)
        ]

    def rows_for(self, system: System) -> list[Row]:
        """A network's own head is not fitted again, so it needs no augmented views."""
        if system.classifier != "head":
            return self.rows
        kept = self.recipe.features_of(system)[0] in self.recipe.stored_features
        rows = self.dataset.rows if kept else self.dataset.part("validation", "test")
        return list(dict.fromkeys(stored_rows(rows)))

    def wanted(self) -> dict[str, list[Row]]:
        """The rows that the systems need of each stored set."""
        wanted = {}
        for system in sorted(self.systems, key=lambda system: system.classifier != "head"):
            for name in self.recipe.features_of(system):
                for key in self.keys[name]:
                    wanted[key] = self.rows_for(system)
        return wanted

    def system_key(self, system: System) -> str:
        recipe, names = self.recipe, self.recipe.features_of(system)
        inputs = [
            (self.keys[name], system.reduce or recipe.features[name].reduce) for name in names
        ]
        classifier = system.classifier, recipe.classifiers.of(system)
        how = recipe.balance, recipe.training.folds, recipe.training.seed
        paper = (recipe.paper, self.dataset.key) if self.dataset.paper else None
        return key_of(
            TRAIN_VERSION,
            self.dataset.fitting_key,
            inputs,
            classifier,
            how,
            paper,
            *library_versions(system),
        )

    def scores_key(self, system: System) -> str:
        return key_of(self.system_key(system), self.dataset.held_key)

    def is_scored(self) -> bool:
        """Whether this is a fold whose scores are all cached."""
        if not self.dataset.fold:
            return False
        stored = (Workspace(self.workspace) / f"artifacts/{_SCORES}").names()
        return set(map(self.scores_key, self.systems)).issubset(stored)


def library_versions(system: System) -> list[str]:
    """A scikit-learn classifier is stored as that version's object. All others are plain arrays."""
    return [metadata.version("scikit-learn")] if system.classifier.startswith("sklearn.") else []


class Scored(NamedTuple):
    """A system's log probabilities on the tuning rows, then the test rows."""

    scores: np.ndarray
    steps: list[np.ndarray]
    notes: list[str]
    widths: list[int]
    milliseconds: dict[str, float]  # to predict for an image: by each encoder, and the classifier


def reductions(
    experiment: Experiment, system: System, step: int, rows: pd.DataFrame
) -> list[Reduction]:
    """The reducers of a step, for its training `rows`."""
    recipe, dataset = experiment.recipe, experiment.dataset
    if dataset.paper and recipe.paper.reduce_on_all:
        rows = dataset.rows
    # Hashes are in random order, so the first of them are a fair sample.
    sample = [(content, 0) for content in sorted(set(rows["content"]))[:MAX_ROWS]]
    found = []
    for name in recipe.features_of(system):
        settings = system.reduce or recipe.features[name].reduce
        if (size := dataset.steps[step].components) and settings.method != "none":
            settings = settings.model_copy(update={"size": size})
        key, seed = experiment.keys[name][step], recipe.training.seed
        found.append(Reduction(experiment.workspace, key, settings, sample, seed))
    return found


def shared_reductions(experiment: Experiment) -> list[list[Reduction]]:
    """The first step's reducers, which systems share, in lists with the same training rows."""
    dataset, recipe = experiment.dataset, experiment.recipe
    train = with_targets(dataset.part("train"), dataset.steps[0])
    found: dict[str, dict[str, Reduction]] = defaultdict(dict)
    for rows, _ in folds(dataset, recipe, 0, train):
        for system in recipe.systems:
            if system.classifier not in ("head", "ensemble"):
                for reduction in reductions(experiment, system, 0, rows):
                    found[key_of(reduction.features, reduction.rows)][reduction.key] = reduction
    return [list(alike.values()) for alike in found.values()]


def fit_system(experiment: Experiment, system: System, threads: int = 1) -> None:
    """Leave the fitted system in the workspace's cache."""
    with threadpool_limits(threads):
        _Fitter(experiment, system, threads).fitted()


def score_system(experiment: Experiment, system: System, threads: int = 1) -> Scored:
    """Fit the system unless it is cached, and score the held-out rows. Of a fold, only the scores
    are kept."""
    if not experiment.dataset.fold:
        return _score(experiment, system, threads)
    workspace, key = Workspace(experiment.workspace), experiment.scores_key(system)
    data = workspace.cached(_SCORES, key, "npz", lambda: pack(_score(experiment, system, threads)))
    return Scored(*unpack(data))


def _score(experiment: Experiment, system: System, threads: int) -> Scored:
    with threadpool_limits(threads):
        fitter, held = _Fitter(experiment, system, threads), experiment.dataset.held
        steps = (fitted := fitter.fitted()).steps
        fused = [fitter.fused(step.inputs, held) for step in steps]
        start = time.perf_counter()
        scores = [
            s.classifier.log_probabilities(rows) for s, rows in zip(steps, fused, strict=True)
        ]
        milliseconds = {system.title: 1000 * (time.perf_counter() - start) / len(held)}
    for key in {source.features for step in steps for source in step.inputs}:
        milliseconds[key] = encoder_milliseconds(fitter.results(key))
    final = class_scores([step.classes for step in steps], scores)
    return Scored(final, scores, fitted.notes, [rows.shape[1] for rows in fused], milliseconds)


class _Fitter:
    def __init__(self, experiment: Experiment, system: System, threads: int) -> None:
        self.experiment, self.system, self.threads = experiment, system, threads
        self.recipe, self.dataset = experiment.recipe, experiment.dataset
        self.workspace = Workspace(experiment.workspace)
        self.results = cache(lambda key: ResultSet(self.workspace.results(key)))
        self._notes: list[str] = []
        self._positions = {row: index for index, row in enumerate(experiment.rows_for(system))}
        self._reduced: dict[str, np.ndarray] = {}

    def fitted(self) -> FittedSystem:
        if self.dataset.fold:
            return self._fit()
        key = self.experiment.system_key(self.system)
        data = self.workspace.cached("systems", key, "npz", lambda: self._fit().to_bytes())
        return FittedSystem.from_bytes(data)

    def fused(self, inputs: list[Input], rows: pd.DataFrame) -> np.ndarray:
        positions = [self._positions[row] for row in stored_rows(rows)]

        def read(source: Input) -> np.ndarray:
            if source.id not in self._reduced:  # one read of the store serves every role
                results, every = self.results(source.features), list(self._positions)
                self._reduced[source.id] = reduced(self.workspace, source, results, every)
            return self._reduced[source.id][positions]

        return fuse(inputs, read)

    def _fit(self) -> FittedSystem:
        if self.system.classifier == "head":
            steps = list(map(self._head, range(len(self.dataset.steps))))
        else:
            steps, notes = fit_steps(self.dataset, self.recipe, self._learn)
            self._notes += notes
        return FittedSystem(steps=steps, notes=list(dict.fromkeys(self._notes)))

    def _learn(
        self, step: int, rows: pd.DataFrame, held: pd.DataFrame
    ) -> tuple[FittedStep, Scorer]:
        from lesion_core.learning.classifiers import fit_classifier

        inputs, names = [], self.recipe.features_of(self.system)
        for name, wanted in zip(
            names, reductions(self.experiment, self.system, step, rows), strict=True
        ):
            reducer = reducer_of(wanted, partial(self.results(wanted.features).values, wanted.rows))
            inputs.append(Input(id=wanted.key, features=wanted.features, reducer=reducer))
            method, size = wanted.settings.method, wanted.settings.size
            if method in ("pca", "tsne-select") and reducer.width < size:
                self._notes.append(
                    f"{name}: {method} kept as many components as the data allow, "
                    f"fewer than {size}."
                )
        if self.system.classifier == "network" and held["group"].isin(rows["group"]).any():
            # It stops early, and there are no tuning rows to do so on.
            stop = held_back(held, "target", self.recipe.training.seed)
            if stop.any():
                rows, held = rows[~rows["group"].isin(held["group"][stop])], held[stop]
        classifier = fit_classifier(
            self.system,
            self.recipe.classifiers,
            (self.fused(inputs, rows), rows["target"].to_numpy(), balance.weights(rows)),
            (self.fused(inputs, held), held["target"].to_numpy()),
            len(self.dataset.steps[step].branches),
            self.recipe.training.seed,
            self.threads,
        )
        fitted = self._step(step, inputs, classifier)
        return fitted, lambda some: classifier.log_probabilities(self.fused(inputs, some))

    def _head(self, step: int) -> FittedStep:
        """The trained network's own last layer. It may be older than some of the classes."""
        (name,) = self.recipe.features_of(self.system)
        key, network = self.experiment.keys[name][step], self.experiment.networks[name][step]
        assert network.head and network.branches
        branches, (weight, bias) = list(self.dataset.steps[step].branches), network.head
        if len(bias) == 1:
            weight, bias = np.pad(weight, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        kept = [n for n, branch in enumerate(network.branches) if branch in branches]
        if len(kept) < len(branches):
            self._notes.append(f"{name} was trained before some classes came: use --relearn.")
        classifier = DenseLayers(
            layers=[[weight[:, kept], bias[kept]]],
            targets=[branches.index(network.branches[n]) for n in kept],
            branches=len(branches),
        )
        return self._step(step, [Input(id=key, features=key)], classifier)

    def _step(self, step: int, inputs: list[Input], classifier: AnyClassifier) -> FittedStep:
        branches = self.dataset.steps[step].branches.values()
        classes = [list(map(self.dataset.classes.index, names)) for names in branches]
        return FittedStep(inputs=inputs, classifier=classifier, classes=classes)
