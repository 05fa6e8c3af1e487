"""A rough guess at how long a job's images and networks will take, to print before it starts."""

from typing import TYPE_CHECKING, NamedTuple

from lesion_core.encoders.spec import Extraction
from lesion_core.extraction.passes import ExtractionPlan
from lesion_core.job import Job
from lesion_core.recipes.imaging import EDGE_SIZE

if TYPE_CHECKING:
    from lesion_core.learning.networks.training import Lesson

# Milliseconds for 224x224 pixels on one core of a recent server.
_COSTS = {"mobilenet": 4, "densenet121": 25, "resnet50": 35, "vgg16": 65, "vgg19": 80, "edges": 3}
_OTHER_COST, _IMAGING_COST = 50, 6
_TRAINING_FACTOR, _GPU_FACTOR = 5, 40


class Estimate(NamedTuple):
    """Milliseconds on one core."""

    imaging: float
    networks: float

    def seconds(self, cores: int = 1, gpus: int = 0) -> float:
        return (self.imaging / cores + self.networks / (gpus * _GPU_FACTOR or cores)) / 1000


def estimate(job: Job) -> Estimate:
    """If no network stops early. Fitting the classifiers is left out."""
    recipe, work, lessons = job.recipe, job.first_pass(), []
    learns = any(features.learn != "frozen" for features in recipe.features.values())
    if job.trains and (learns or job.specs.learns_edges or recipe.balance.method == "augment"):
        from lesion_core.learning.systems import Experiment

        study = job.study()
        lessons = study.edge_lessons() + study.network_lessons()
        rows = [(file.content, 0) for file in job.files]
        rows += [row for own in study.datasets for row in Experiment("", recipe, own, {}, {}).rows]
        frozen = [
            specs[0]
            for name, specs in job.specs.features().items()
            if recipe.features[name].learn == "frozen"
        ]
        wanted = dict.fromkeys((spec.key for spec in frozen), rows)
        work = ExtractionPlan(job.workspace, Extraction.of(frozen), job.files, wanted)
    costs = {
        spec.key: _cost(spec.encoder.weights.architecture, spec.encoder.size) * spec.flips
        for spec in work.extraction.features
    }
    networks = sum(costs.get(key, 0) * count for key, count in work.needs().items())
    networks += sum(lesson_cost(lesson) for lesson in lessons)
    return Estimate(_IMAGING_COST * len(work.items), networks)


def lesson_cost(lesson: "Lesson") -> float:
    """Milliseconds on one core to learn a stage, and then to run it on every image."""
    from lesion_core.learning.dataset import with_targets
    from lesion_core.learning.hierarchy import folds

    recipe, dataset = lesson.recipe, lesson.dataset
    if lesson.masks:
        cost = _cost("edges", (EDGE_SIZE, EDGE_SIZE))
        views: float = len(lesson.masks) * recipe.segmentation.edge_epochs
    else:
        cost = _cost(
            lesson.start.architecture if lesson.start else "", recipe.features[lesson.name].size
        )
        epochs = recipe.training.max_epochs * (1 - recipe.training.freeze)
        views = epochs * sum(
            len(fit)
            for at, step in enumerate(dataset.steps)
            for fit, _ in folds(dataset, recipe, at, with_targets(dataset.part("train"), step))
        )
    return cost * (_TRAINING_FACTOR * views + len(lesson.files))


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _cost(architecture: str, size: tuple[int, int]) -> float:
    cost = next((ms for name, ms in _COSTS.items() if architecture.startswith(name)), _OTHER_COST)
    return cost * size[0] * size[1] / 224**2
