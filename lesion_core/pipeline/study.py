"""The part of a job that depends on labels: the split, learned stages, experiments, the model."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from lesion_core.catalog.identity import with_groups
from lesion_core.catalog.join import Catalog
from lesion_core.catalog.listing import File
from lesion_core.encoders.spec import FACTS, Extraction, FeatureSpec, ViewSpec
from lesion_core.errors import LesionError
from lesion_core.extraction.passes import ExtractionPlan
from lesion_core.extraction.specs import EDGE_BACKBONE
from lesion_core.learning.dataset import (
    Dataset,
    class_summary,
    classes_of,
    grouping,
    make_dataset,
    paper_dataset,
    split_images,
)
from lesion_core.learning.networks.training import Lesson, exposure, find_masks, has_leaked
from lesion_core.learning.reductions import TRAIN_VERSION
from lesion_core.learning.referral import check_named, holds_malignancy, referred_classes
from lesion_core.learning.split import Ledger, given_roles
from lesion_core.learning.systems import Experiment, library_versions
from lesion_core.recipes.schema import Recipe
from lesion_core.store.keys import key_of
from lesion_core.store.results import ResultSet, Row

if TYPE_CHECKING:
    from lesion_core.job import Job


def check_labels(catalog: Catalog, recipe: Recipe) -> None:
    images = catalog.images
    labelled = classes_of(images["label"], recipe.class_of) != ""
    if not labelled.any():
        labels = sorted(set(images["label"]) - {""})
        hint = " ".join(catalog.notes[:2]) or "Give --labels CSV, or keep a folder to a class."
        if labels:
            hint = f"The labels are {labels[:10]}, and the recipe's are {list(recipe.classes)}."
        raise LesionError(f"No image has a label to learn from. {hint}")
    if catalog.unlinked:
        raise LesionError(
            "Many of these images show the same lesion, and without lesion ids a lesion would be "
            f"both trained and tested on. Put {catalog.unlinked}, or give it as --metadata."
        )
    if images["label"][labelled].nunique() < 2:
        raise LesionError(
            f"Training needs two classes, and all are {images['label'][labelled].iloc[0]}."
        )
    classes = list(class_summary(images["label"], recipe)["classes"])
    check_named(classes, recipe.classes, recipe.refer.classes)
    if (images["split"] != "").any():
        given_roles(with_groups(images, {})[labelled])
    for system in recipe.systems:
        if system.classifier.startswith("sklearn."):
            from lesion_core.learning.classifiers import try_estimator

            try_estimator(system)


class Study:
    def __init__(self, job: "Job") -> None:
        self.job, self.workspace, self.recipe, self.specs = (
            job,
            job.workspace,
            job.recipe,
            job.specs,
        )
        images = job.catalog.images
        self.facts = ResultSet(self.workspace.results(FACTS)).by_content()
        self.fingerprints = {content: row["fingerprint"] for content, row in self.facts.items()}
        # An image that was set aside can still be the link between two others.
        images = with_groups(images, self.fingerprints)
        self.images = images[~images["content"].isin(list(job.set_aside))]
        self.ledger = Ledger(self.workspace, self.recipe.split)
        self.split = split_images(self.images, self.recipe, self.ledger.roles)
        self.dataset = make_dataset(self.split, self.recipe)
        self.datasets = [self.dataset]
        everything = replace(self.dataset, rows=self.dataset.rows.assign(role="train"))
        self.refit_datasets = [everything] if self.recipe.refit else []
        if self.recipe.paper.compare:
            self.datasets.append(paper_dataset(self.dataset, self.split, self.recipe))

    def edge_lessons(self) -> list[Lesson]:
        if not self.specs.learns_edges or self._is_learned(key := self.specs.edges_key()):
            return []
        collection = self.job.collection
        urls = [collection.find(place) for place in collection.setup.masks]
        if None in urls:
            missing = collection.setup.masks[urls.index(None)].url
            raise LesionError(f"The masks in {missing} are missing. Give --masks, or forget them.")
        masks = find_masks(list(map(str, urls)), self.split[self.split["role"] == "train"])
        view = ViewSpec(kind="whole", enhanced=False, imaging=self.recipe.imaging, outline=None)
        seen = exposure(self.split[self.split["role"] == "train"])
        return [self._lesson(key, "edges", self.dataset, view, EDGE_BACKBONE, seen, masks)]

    def network_lessons(self) -> list[Lesson]:
        found = {}
        for dataset in self.datasets + self.refit_datasets:
            for name, features in self.recipe.features.items():
                if features.learn == "frozen" or (view := self.specs.view(name)) is None:
                    continue
                key = self.specs.network_key(name, self._apart(dataset))
                if not self._is_learned(key):
                    seen = exposure(self.split if dataset is self.dataset else self.split[:0])
                    found[key] = self._lesson(key, name, dataset, view, features.encoder, seen)
        return list(found.values())

    def lessons_used(self) -> list[dict[str, Any]]:
        """The records of the learned stages behind the leak-free systems."""
        names = [name for name, own in self.recipe.features.items() if own.learn != "frozen"]
        keys = [self.specs.network_key(name) for name in names]
        keys += [self.specs.edges_key()] if self.specs.learns_edges else []
        return list(filter(None, map(self.specs.lesson, keys)))

    def experiments(self) -> list[Experiment]:
        """The leak-free one first."""
        return list(map(self._experiment, self.datasets))

    def refits(self) -> list[Experiment]:
        """The leak-free experiment with every labelled image in training, if that is asked for."""
        return list(map(self._experiment, self.refit_datasets))

    def files_of(self, rows: pd.DataFrame) -> list[File]:
        """One for each content, in the order in which they were stored: it reads each part once."""
        wanted = set(rows["content"])
        return list({f.content: f for f in self.job.files if f.content in wanted}.values())

    def features(self, dataset: Dataset) -> dict[str, list[FeatureSpec]]:
        return self.specs.features(self._apart(dataset))

    def second_pass(self) -> ExtractionPlan:
        """Augmented views of training images, and features that only some images need."""
        rows: dict[str, list[Row]] = {}
        for experiment in self.experiments() + self.refits():
            for key, wanted in experiment.wanted().items():
                rows[key] = rows.get(key, []) + wanted
        sets = (self.features(dataset) for dataset in self.datasets + self.refit_datasets)
        specs = [spec for features in sets for own in features.values() for spec in own]
        return ExtractionPlan(self.workspace, Extraction.of(specs), self.job.files, rows)

    def evaluated_id(self) -> str:
        recipe = self.recipe.model_dump(
            mode="json", exclude={"refit": True, "features": {"__all__": {"encoder"}}}
        )
        data = [(experiment.dataset.key, experiment.keys) for experiment in self.experiments()]
        return key_of(TRAIN_VERSION, recipe, data, grouping(self.split), *self._unusual())[:12]

    def _unusual(self) -> list[Any]:
        """What else shapes the model. Each counts only where it applies, so the usual model keeps
        its id from release to release."""
        recipe, labels = self.recipe, self.recipe.classes
        referred = referred_classes(self.dataset.classes, labels, recipe.refer.classes)
        unknown = [name for name in referred if not holds_malignancy(name, labels.get(name, []))]
        libraries = [version for system in recipe.systems for version in library_versions(system)]
        return list(filter(None, [unknown, libraries, self.workspace.marker.get("revision")]))

    def model_id(self) -> str:
        return self.evaluated_id() + ("-refit" if self.recipe.refit else "")

    def is_trained(self) -> bool:
        name = self.model_id()
        cards = [f"models/{own}/model.json" for own in (name, name.removesuffix("-refit"))]
        return all(map(self.workspace.exists, [*cards, f"reports/{name}/metrics.json"]))

    def pending(self) -> list[str]:
        """In words, the work that is left, as far as it can be known yet."""
        if lessons := self.edge_lessons() or self.network_lessons():
            return [f"learn {lesson.name}" for lesson in lessons] + [
                "extract its features",
                "train",
            ]
        work = [f"{count} images: {why}" for why, count in self.second_pass().reasons().items()]
        return work + ([] if self.is_trained() else ["train: no model has these labels and recipe"])

    def conclude(self) -> dict[str, Any]:
        from lesion_core.pipeline.promotion import conclude

        return conclude(self)

    def _apart(self, dataset: Dataset) -> str | None:
        """What sets a dataset's networks apart from those behind the leak-free figures."""
        return dataset.key if dataset.paper else None if dataset is self.dataset else "refit"

    def _experiment(self, dataset: Dataset) -> Experiment:
        keys, heads = {}, {}
        for name, specs in self.features(dataset).items():
            keys[name] = [specs[at % len(specs)].key for at in range(len(dataset.steps))]
            if self.recipe.features[name].learn != "frozen":
                lesson = self.specs.lesson(self.specs.network_key(name, self._apart(dataset)))
                heads[name] = lesson["steps"] if lesson else []
        return Experiment(self.workspace.url, self.recipe, dataset, keys, heads)

    def _is_learned(self, key: str) -> bool:
        if self.job.request.relearn and key not in self.job.relearned:
            return False
        if (lesson := self.specs.lesson(key)) is None or has_leaked(lesson, self.split):
            return False
        branches = set(self.dataset.steps[0].branches)  # the labels may all have been replaced
        return len(branches.intersection(lesson["steps"][0].get("branches", branches))) > 1

    def _lesson(
        self, key: str, name: str, dataset: Dataset, view: ViewSpec, encoder: str, *rest: Any
    ) -> Lesson:
        files = {file.content: file for file in self.job.files}
        start, url = self.specs.weights.get(encoder), self.workspace.url
        return Lesson(key, name, url, self.recipe, dataset, view, start, files, *rest)
