"""The part of the plan that depends on labels: the split, networks to train, and experiments."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from lesion_core.catalog.identity import Grouping, Seen, SplitLedger
from lesion_core.catalog.masks import find_masks
from lesion_core.catalog.tables import is_id_heading
from lesion_core.encoders.spec import Extraction, FeatureSpec, ViewSpec
from lesion_core.errors import LesionError
from lesion_core.evaluation.slices import Slices, slices_of
from lesion_core.extraction.plan import ExtractionPlan
from lesion_core.extraction.specs import EDGE_BACKBONE
from lesion_core.extraction.trained import TrainingResult, read_trained
from lesion_core.learning.dataset import (
    Dataset,
    distinct,
    make_dataset,
    paper_dataset,
    rows_key,
    split_images,
)
from lesion_core.learning.folds import by_value, stratified
from lesion_core.learning.networks.task import TrainingTask
from lesion_core.learning.reductions import TRAIN_VERSION
from lesion_core.learning.referral import referred_classes
from lesion_core.learning.systems import Experiment, library_versions
from lesion_core.pipeline.request import Folding
from lesion_core.store.keys import key_of
from lesion_core.store.layout import CARD, PREDICTIONS, REFIT
from lesion_core.store.results import Row
from lesion_core.use.grouping import Pictures
from lesion_core.use.snapshot import Snapshot


@dataclass(frozen=True)
class Study:
    """The grouped and split images of a snapshot. Its methods only read the store."""

    snapshot: Snapshot
    pictures: Pictures
    images: pd.DataFrame  # all usable ones, with their groups
    split: pd.DataFrame  # those that have a class, with their roles
    ledger: SplitLedger
    dataset: Dataset  # the leak-free one
    paper: Dataset | None  # under a paper's protocol, if that is asked for
    refit: Dataset | None  # with every image in training, if that is asked for
    folding: Folding | None = None
    folds: dict[str, Dataset] = field(default_factory=dict)  # by name, in a cross-validation

    @classmethod
    def of(cls, pictures: Pictures, folding: Folding | None = None) -> "Study":
        snapshot, recipe, images = pictures.snapshot, pictures.snapshot.recipe, pictures.grouped()
        ledger = SplitLedger(snapshot.workspace, recipe.split)
        if folding and not snapshot.specs.trains_edges:  # only that network follows the split
            split = split_images(images.assign(split=""), recipe, {})
        else:
            split = split_images(images, recipe, ledger.roles)
        dataset = make_dataset(split, recipe)
        if folding:
            study = cls(snapshot, pictures, images, split, ledger, dataset, None, None, folding)
            if folding.by is None:
                return replace(study, folds=stratified(dataset, folding.folds, recipe))
            values = study.of_rows(snapshot.catalog().column(folding.by))
            if is_id_heading(folding.by):
                # The report is for sharing, so ids become numbers.
                numbers = pd.Series(pd.factorize(values)[0] + 1, name=values.name).astype(str)
                values = numbers.where(values != "", "")
            return replace(study, folds=by_value(dataset, values, recipe))
        paper = paper_dataset(dataset, split, recipe) if recipe.paper.compare else None
        refit = (
            replace(dataset, rows=dataset.rows.assign(role="train"), inner=0)
            if recipe.refit
            else None
        )
        return cls(snapshot, pictures, images, split, ledger, dataset, paper, refit)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The dataset's rows, with all that the catalog knows of them."""
        return distinct(self.split.assign(place=self.split.index))

    def of_rows(self, values: pd.Series) -> pd.Series:
        """From a value for each image of the catalog, one for each of `rows`."""
        return values.loc[self.rows["place"]].reset_index(drop=True)

    @cached_property
    def slices(self) -> Slices:
        found = slices_of(self.snapshot.catalog(), self.snapshot.recipe.slices)
        return {name: self.of_rows(values) for name, values in found.items()}

    @property
    def evaluated(self) -> list[Dataset]:
        """The datasets that have test rows, the leak-free one first."""
        return list(self.folds.values() or filter(None, [self.dataset, self.paper]))

    @property
    def datasets(self) -> list[Dataset]:
        return self.evaluated + ([self.refit] if self.refit else [])

    def edge_tasks(self, relearn: bool) -> list[TrainingTask]:
        """The edge network's training task, unless it is pinned or not wanted."""
        specs, collection = self.snapshot.specs, self.snapshot.collection
        if not specs.trains_edges or (self._is_pinned(key := specs.edges_key()) and not relearn):
            return []
        urls = {place.url: collection.find(place) for place in collection.setup.masks}
        for missing in (url for url in urls if urls[url] is None):
            raise LesionError(f"The masks in {missing} are missing. Give --masks, or forget them.")
        train = self.split[self.split["role"] == "train"]
        view = ViewSpec(kind="whole", enhanced=False, imaging=specs.recipe.imaging, outline=None)
        task = self._task(key, "edges", self.dataset, view, EDGE_BACKBONE, train)
        return [replace(task, masks=find_masks(list(map(str, urls.values())), train))]

    def network_tasks(self, relearn: bool) -> list[TrainingTask]:
        """The training tasks of the encoders that are not frozen, and not pinned yet."""
        specs, tasks = self.snapshot.specs, {}
        for dataset in self.datasets:
            for name, features in specs.recipe.features.items():
                if features.learn == "frozen" or (view := specs.view(name)) is None:
                    continue
                key = specs.network_key(name, self._namespace(dataset))
                if relearn or not self._is_pinned(key):
                    seen = self.split if dataset is self.dataset else self.split[:0]
                    tasks[key] = self._task(key, name, dataset, view, features.encoder, seen)
        return list(tasks.values())

    def trained_networks(self) -> list[TrainingResult]:
        """Those behind the leak-free systems."""
        specs, sets = self.snapshot.specs, self.snapshot.recipe.features
        keys = [specs.network_key(name) for name in sets if sets[name].learn != "frozen"]
        keys += [specs.edges_key()] if specs.trains_edges else []
        return [result for key in keys if (result := read_trained(specs.workspace, key))]

    def features(self, dataset: Dataset) -> dict[str, list[FeatureSpec]]:
        return self.snapshot.specs.features(self._namespace(dataset))

    def experiment(self, dataset: Dataset) -> Experiment:
        specs, keys, networks = self.snapshot.specs, {}, {}
        for name, by_step in self.features(dataset).items():
            keys[name] = [by_step[step % len(by_step)].key for step in range(len(dataset.steps))]
            if specs.recipe.features[name].learn != "frozen":
                key = specs.network_key(name, self._namespace(dataset))
                networks[name] = (
                    result.networks if (result := read_trained(specs.workspace, key)) else []
                )
        return Experiment(specs.workspace.url, specs.recipe, dataset, keys, networks)

    def extraction(self) -> ExtractionPlan:
        """Augmented views of training images, and features that only some images need."""
        rows: dict[str, list[Row]] = {}
        specs = []
        for dataset in self.datasets:
            specs += [spec for by_step in self.features(dataset).values() for spec in by_step]
            experiment = self.experiment(dataset)
            augmented = self.snapshot.recipe.balance.method == "augment"
            for part in [experiment, *(experiment.inner if augmented else ())]:
                for key, wanted in part.wanted().items():
                    rows[key] = rows.get(key, []) + wanted
        return ExtractionPlan(
            self.snapshot.workspace, Extraction.of(specs), self.snapshot.files, rows
        )

    def evaluated_id(self) -> str:
        """The id of the model that is scored on the test lesions, or of the cross-validation: a
        hash of all that shapes it and its report."""
        recipe = self.snapshot.recipe
        exclude: Any = {"refit": True, "features": {"__all__": {"encoder"}}}
        described = [rows_key(self.rows, ["lesion", "patient", "joined_by"]), list(self.folds)]
        key = key_of(
            TRAIN_VERSION,
            recipe.model_dump(mode="json", exclude=exclude),
            [(dataset.key, self.experiment(dataset).keys) for dataset in self.evaluated],
            Grouping.of(self.split)._asdict(),
            described,
            {name: values.astype(str).fillna("").tolist() for name, values in self.slices.items()},
            referred_classes(self.dataset.classes, recipe.classes, recipe.refer),
            [version for system in recipe.systems for version in library_versions(system)],
            self.snapshot.workspace.marker.get("revision"),
        )
        return "crossval-" * bool(self.folds) + key[:12]

    def model_id(self) -> str:
        return self.evaluated_id() + (REFIT if self.refit else "")

    def is_trained(self) -> bool:
        name = self.model_id()
        paths = [f"reports/{name}/metrics.json"]
        if not self.folds:
            paths += [f"models/{model}/{CARD}" for model in (name, evaluated_id_of(name))]
        scored = (
            workspace := self.snapshot.workspace
        ) / f"artifacts/{PREDICTIONS}/{self.evaluated_id()}"
        return all(map(workspace.exists, paths)) and bool(scored.names())

    def pending(self, relearn: bool) -> list[str]:
        """In words, the work that is left, as far as it can be known yet."""
        if tasks := self.edge_tasks(relearn) or self.network_tasks(relearn):
            return [*(f"learn {task.name}" for task in tasks), "extract its features", "train"]
        work = [f"{count} images: {why}" for why, count in self.extraction().reasons().items()]
        return work + ([] if self.is_trained() else ["train: no model has these labels and recipe"])

    def _namespace(self, dataset: Dataset) -> str | None:
        return (
            dataset.key
            if dataset.paper or dataset.fold
            else None
            if dataset is self.dataset
            else "refit"
        )

    def _is_pinned(self, key: str) -> bool:
        """Whether a trained network exists and may still be used."""
        result = read_trained(self.snapshot.workspace, key)
        if result is None or result.seen.leaks_into(self.split):
            return False
        branches = set(self.dataset.steps[0].branches)  # the labels may all have been replaced
        return len(branches.intersection(result.networks[0].branches or branches)) > 1

    def _task(
        self,
        key: str,
        name: str,
        dataset: Dataset,
        view: ViewSpec,
        encoder: str,
        seen: pd.DataFrame,
    ) -> TrainingTask:
        specs, files = self.snapshot.specs, {file.content: file for file in self.snapshot.files}
        url, start = specs.workspace.url, specs.weights.get(encoder)
        return TrainingTask(
            key, name, url, specs.recipe, dataset, view, start, files, Seen.groups(seen)
        )


def evaluated_id_of(model: str) -> str:
    """For a refit model, its predecessor; else the model itself."""
    return model.removesuffix(REFIT)
