"""A rough guess at how long a run will take, to print before it starts."""

from typing import TYPE_CHECKING, NamedTuple

from lesion_core.encoders.spec import Extraction
from lesion_core.extraction.plan import ExtractionPlan
from lesion_core.pipeline.plan import Plan
from lesion_core.recipes.imaging import EDGE_SIZE

if TYPE_CHECKING:
    from lesion_core.learning.networks.task import TrainingTask

# Milliseconds for 224x224 pixels on one core of a recent server.
_COSTS = {"mobilenet": 4, "densenet121": 25, "resnet50": 35, "vgg16": 65, "vgg19": 80, "edges": 3}
_OTHER_COST, _IMAGING_COST = 50, 10
# Milliseconds on one core for a training row: in each fit, and for each set that is reduced.
_FIT_COST, _REDUCE_COST = 0.45, 1.4
_START_SECONDS, _REPORT_SECONDS, _GROUP_SECONDS = 5, 9, 0.002
_TRAINING_FACTOR, _GPU_FACTOR = 5, 40


class Duration(NamedTuple):
    """Milliseconds on one core."""

    cpu: float
    networks: float
    fixed: float  # seconds that more cores do not shorten

    def seconds(self, cores: int = 1, gpus: int = 0) -> float:
        return (
            self.fixed + (self.cpu / cores + self.networks / (gpus * _GPU_FACTOR or cores)) / 1000
        )


def estimate_duration(plan: Plan) -> Duration:
    """It assumes that no network stops early."""
    snapshot, recipe, work, tasks = plan.snapshot, plan.snapshot.recipe, plan.extraction, []
    learns = any(features.learn != "frozen" for features in recipe.features.values())
    if plan.trains and (
        learns or snapshot.specs.trains_edges or recipe.balance.method == "augment"
    ):
        study, relearn, sets = plan.study, plan.request.relearn, snapshot.specs.features()
        tasks = study.edge_tasks(relearn) + study.network_tasks(relearn)
        rows = [(file.content, 0) for file in snapshot.files]
        rows += [row for dataset in study.evaluated for row in study.experiment(dataset).rows]
        frozen = [sets[name][0] for name in sets if recipe.features[name].learn == "frozen"]
        wanted = dict.fromkeys((spec.key for spec in frozen), rows)
        work = ExtractionPlan(snapshot.workspace, Extraction.of(frozen), snapshot.files, wanted)
    costs = {
        spec.key: _cost(spec.encoder.weights.architecture, spec.encoder.size) * spec.flips
        for spec in work.extraction.features
    }
    networks = sum(costs.get(key, 0) * count for key, count in work.needs().items())
    networks += sum(map(training_cost, tasks))
    cpu, fixed = _IMAGING_COST * len(work.items), _START_SECONDS * plan.has_work
    if not plan.trains or not plan.has_work:
        return Duration(cpu, networks, fixed)
    grouping = _GROUP_SECONDS * (len(plan.extraction.items) + len(plan.pictures.due))
    return Duration(cpu + _fitting_cost(plan), networks, fixed + grouping + _REPORT_SECONDS)


def _fitting_cost(plan: Plan) -> float:
    recipe, folding = plan.snapshot.recipe, plan.request.folding
    rows = sum(plan.classes["classes"].values()) * (1 - recipe.split.test - recipe.split.validation)
    # Together, a model and its calibration folds see each row as often as there are folds.
    passes = (
        folding.folds if folding else recipe.calibration.folds + recipe.paper.compare + recipe.refit
    )
    fits = sum(system.classifier not in ("head", "ensemble") for system in recipe.systems)
    each = _FIT_COST * fits + _REDUCE_COST * len(recipe.stored_features)
    return rows * passes * recipe.training.folds * each


def training_cost(task: "TrainingTask") -> float:
    """Milliseconds on one core to train a task's networks, and then to run them on every image."""
    from lesion_core.learning.dataset import with_targets
    from lesion_core.learning.hierarchy import folds

    recipe, dataset = task.recipe, task.dataset
    if task.masks:
        cost = _cost("edges", (EDGE_SIZE, EDGE_SIZE))
        views: float = len(task.masks) * recipe.segmentation.edge_epochs
    else:
        cost = _cost(task.start.architecture if task.start else "", recipe.features[task.name].size)
        epochs = recipe.training.max_epochs * (1 - recipe.training.freeze)
        views = epochs * sum(
            len(fit)
            for index, step in enumerate(dataset.steps)
            for fit, _ in folds(dataset, recipe, index, with_targets(dataset.part("train"), step))
        )
    return cost * (_TRAINING_FACTOR * views + len(task.files))


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _cost(architecture: str, size: tuple[int, int]) -> float:
    cost = next((ms for name, ms in _COSTS.items() if architecture.startswith(name)), _OTHER_COST)
    return cost * size[0] * size[1] / 224**2
