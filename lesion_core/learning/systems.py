"""Training one system: reduce, fuse and classify at each step, with every fit cached by key."""

import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from lesion_core.extraction.tables import encoder_milliseconds
from lesion_core.learning import balance
from lesion_core.learning.dataset import Dataset, stored_rows, with_targets
from lesion_core.learning.hierarchy import Scorer, fit_steps, folds
from lesion_core.learning.inference import Fitted, class_scores, classify, fuse
from lesion_core.learning.reducers import MAX_ROWS, width_of
from lesion_core.learning.reductions import TRAIN_VERSION, Reduction, reduced, reducer_of
from lesion_core.recipes.schema import Recipe, System
from lesion_core.store.keys import key_of
from lesion_core.store.packing import pack, unpack
from lesion_core.store.results import ResultSet, Row
from lesion_core.store.workspace import Workspace


@dataclass(frozen=True)
class Experiment:
    """A recipe on a dataset. `keys` and `heads` have an entry for each step of the tree."""

    workspace: str
    recipe: Recipe
    dataset: Dataset
    keys: dict[str, list[str]]
    heads: dict[str, list[Fitted]]

    @cached_property
    def rows(self) -> list[Row]:
        """Every image's plain view, and the augmented views of training images."""
        train = self.dataset.part("train")
        views = balance.with_views(train, balance.factors(train, self.recipe.balance))
        return list(dict.fromkeys(stored_rows(self.dataset.rows) + stored_rows(views)))

    def rows_for(self, system: System) -> list[Row]:
        """A network's own head is not fitted again, so it needs no augmented views."""
        if system.classifier != "head":
            return self.rows
        kept = self.recipe.features_of(system)[0] in self.recipe.kept
        rows = self.dataset.rows if kept else self.dataset.part("validation", "test")
        return list(dict.fromkeys(stored_rows(rows)))

    def wanted(self) -> dict[str, list[Row]]:
        wanted = {}
        systems = [s for s in self.recipe.systems if s.classifier != "ensemble"]
        for system in sorted(systems, key=lambda system: system.classifier != "head"):
            for name in self.recipe.features_of(system):
                for key in self.keys[name]:
                    wanted[key] = self.rows_for(system)
        return wanted

    def system_key(self, system: System) -> str:
        recipe, names = self.recipe, self.recipe.features_of(system)
        inputs = [
            (self.keys[name], system.reduce or recipe.features[name].reduce) for name in names
        ]
        classifier = (
            system.classifier,
            getattr(recipe.classifiers, system.classifier, system.options),
        )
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


def library_versions(system: System) -> list[str]:
    """A scikit-learn classifier is stored as that version's object. All others are plain arrays."""
    return [metadata.version("scikit-learn")] if system.classifier.startswith("sklearn.") else []


class Scored(NamedTuple):
    """A system's log probabilities on the validation rows, then the test rows."""

    scores: np.ndarray
    steps: list[np.ndarray]
    notes: list[str]
    widths: list[int]
    milliseconds: dict[str, float]  # to predict for an image: by each encoder, and the classifier


def reductions(
    experiment: Experiment, system: System, at: int, rows: pd.DataFrame
) -> list[Reduction]:
    """The reducers of step `at`, for its training `rows`."""
    recipe, dataset = experiment.recipe, experiment.dataset
    if dataset.paper and recipe.paper.reduce_on_all:
        rows = dataset.rows
    # Hashes are in random order, so the first of them are a fair sample.
    sample = [(content, 0) for content in sorted(set(rows["content"]))[:MAX_ROWS]]
    found = []
    for name in recipe.features_of(system):
        settings = system.reduce or recipe.features[name].reduce
        if (size := dataset.steps[at].components) and settings.method != "none":
            settings = settings.model_copy(update={"size": size})
        key, seed = experiment.keys[name][at], recipe.training.seed
        found.append(Reduction(experiment.workspace, key, settings, sample, seed))
    return found


def shared_reductions(experiment: Experiment) -> list[list[Reduction]]:
    """Those of the first step, which systems have in common, so are best done beforehand.

    They are in lists that read the same features and rows.
    """
    dataset, recipe = experiment.dataset, experiment.recipe
    train = with_targets(dataset.part("train"), dataset.steps[0])
    found: dict[str, dict[str, Reduction]] = defaultdict(dict)
    for rows, _ in folds(dataset, recipe, 0, train):
        for system in recipe.systems:
            if system.classifier not in ("head", "ensemble"):
                for own in reductions(experiment, system, 0, rows):
                    found[key_of(own.features, own.rows)][own.key] = own
    return [list(alike.values()) for alike in found.values()]


def refit_system(experiment: Experiment, system: System, threads: int = 1) -> None:
    with threadpool_limits(threads):
        _Fitter(experiment, system, threads).record()


def train_system(experiment: Experiment, system: System, threads: int = 1) -> Scored:
    with threadpool_limits(threads):
        fitter = _Fitter(experiment, system, threads)
        record = fitter.record()
        dataset, steps = experiment.dataset, record["steps"]
        held = pd.concat([dataset.part("validation"), dataset.part("test")])
        fused = [fitter.fused(step["inputs"], held) for step in steps]
        start = time.perf_counter()
        scores = [classify(s["classifier"], rows) for s, rows in zip(steps, fused, strict=True)]
        milliseconds = {system.title: 1000 * (time.perf_counter() - start) / len(held)}
    for key in {part["key"] for step in steps for part in step["inputs"]}:
        milliseconds[key] = encoder_milliseconds(fitter.results(key))
    widths = [rows.shape[1] for rows in fused]
    return Scored(class_scores(steps, scores), scores, record["notes"], widths, milliseconds)


class _Fitter:
    def __init__(self, experiment: Experiment, system: System, threads: int) -> None:
        self.experiment, self.system, self.threads = experiment, system, threads
        self.workspace = Workspace(experiment.workspace)
        self.notes: list[str] = []
        self._places = {row: at for at, row in enumerate(experiment.rows_for(system))}
        self._sets: dict[str, ResultSet] = {}
        self._reduced: dict[str, np.ndarray] = {}

    def record(self) -> Fitted:
        key = self.experiment.system_key(self.system)
        return unpack(self.workspace.cached("systems", key, "npz", self._fit))

    def _fit(self) -> bytes:
        dataset, recipe = self.experiment.dataset, self.experiment.recipe
        if self.system.classifier == "head":
            steps = [self._head(at) for at in range(len(dataset.steps))]
        else:
            steps, notes = fit_steps(dataset, recipe, self._learn)
            self.notes += notes
        for fitted, step in zip(steps, dataset.steps, strict=True):
            branches = step.branches.values()
            fitted["classes"] = [list(map(dataset.classes.index, names)) for names in branches]
        return pack({"steps": steps, "notes": list(dict.fromkeys(self.notes))})

    def fused(self, inputs: list[Fitted], rows: pd.DataFrame) -> np.ndarray:
        places = [self._places[row] for row in stored_rows(rows)]

        def read(part: Fitted) -> np.ndarray:
            if part["id"] not in self._reduced:  # one read of the store serves every role
                results, every = self.results(part["key"]), list(self._places)
                self._reduced[part["id"]] = reduced(self.workspace, part, results, every)
            return self._reduced[part["id"]][places]

        return fuse(inputs, read)

    def results(self, key: str) -> ResultSet:
        return self._sets.setdefault(key, ResultSet(self.workspace.results(key)))

    def _learn(self, at: int, rows: pd.DataFrame, held: pd.DataFrame) -> tuple[Any, Scorer]:
        from lesion_core.learning.classifiers import fit_classifier

        recipe, inputs = self.experiment.recipe, []
        names = recipe.features_of(self.system)
        for name, wanted in zip(
            names, reductions(self.experiment, self.system, at, rows), strict=True
        ):
            reducer = reducer_of(wanted, partial(self.results(wanted.features).values, wanted.rows))
            inputs.append({"id": wanted.key, "key": wanted.features, "reducer": reducer})
            if wanted.settings.method in ("pca", "tsne-select") and (
                width_of(reducer) < wanted.settings.size
            ):
                self.notes.append(
                    f"{name}: {wanted.settings.method} kept as many components as the data "
                    f"allow, fewer than {wanted.settings.size}."
                )
        classifier = fit_classifier(
            self.system,
            recipe.classifiers,
            (self.fused(inputs, rows), rows["target"].to_numpy(), balance.weights(rows)),
            (self.fused(inputs, held), held["target"].to_numpy()),
            len(self.experiment.dataset.steps[at].branches),
            recipe.training.seed,
            self.threads,
        )
        fitted = {"inputs": inputs, "classifier": classifier}
        return fitted, lambda some: classify(classifier, self.fused(inputs, some))

    def _head(self, at: int) -> Fitted:
        """The learned network's own last layer. It may be older than some of the classes."""
        (name,) = self.experiment.recipe.features_of(self.system)
        key, learned = self.experiment.keys[name][at], self.experiment.heads[name][at]
        branches, (weight, bias) = list(self.experiment.dataset.steps[at].branches), learned["head"]
        if len(bias) == 1:
            weight, bias = np.pad(weight, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
        kept = [n for n, branch in enumerate(learned["branches"]) if branch in branches]
        targets = [branches.index(learned["branches"][n]) for n in kept]
        if len(kept) < len(branches):
            self.notes.append(f"{name} was learned before some classes came: use --relearn.")
        layers = [[weight[:, kept], bias[kept]]]
        classifier = {"kind": "layers", "layers": layers, "targets": targets}
        inputs = [{"id": key, "key": key, "reducer": {}}]
        return {"inputs": inputs, "classifier": classifier | {"branches": len(branches)}}
