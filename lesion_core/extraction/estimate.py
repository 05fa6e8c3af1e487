"""A rough guess at how long work will take, to print before it starts."""

from collections.abc import Iterable
from typing import Any

from lesion_core.encoders.spec import Encoder
from lesion_core.extraction.passes import Pass

# Milliseconds for 224x224 pixels on one core of a recent server.
_COSTS = {"mobilenet": 4, "densenet121": 25, "resnet50": 35, "vgg16": 65, "vgg19": 80, "edges": 6}
_OTHER_COST, _IMAGING_COST = 50, 8
_TRAINING_FACTOR, _GPU_FACTOR = 5, 40


def _milliseconds(architecture: str, size: tuple[int, int]) -> float:
    cost = next((ms for name, ms in _COSTS.items() if architecture.startswith(name)), _OTHER_COST)
    return cost * size[0] * size[1] / 224**2


def _cost(encoder: Encoder) -> float:
    return _milliseconds(encoder.weights.architecture, encoder.size)


def extraction_seconds(work: Pass, cores: int, gpus: int) -> float:
    costs = {spec.key: _cost(spec.encoder) * spec.flips for spec in work.extraction.features}
    encoding = sum(costs.get(key, 0) * count for key, count in work.needs().items())
    return (
        _IMAGING_COST * len(work.items) / cores + encoding / (gpus * _GPU_FACTOR or cores)
    ) / 1000


def learning_seconds(lessons: Iterable[Any], cores: int, gpus: int) -> float:
    """If no network stops early."""
    from lesion_core.imaging.settings import EDGE_SIZE
    from lesion_core.learning.dataset import with_targets
    from lesion_core.learning.hierarchy import folds

    total = 0.0
    for lesson in lessons:
        recipe, dataset = lesson.recipe, lesson.dataset
        if lesson.masks:
            views = len(lesson.masks) * recipe.segmentation.edge_epochs
            total += views * _milliseconds("edges", (EDGE_SIZE, EDGE_SIZE))
            continue
        features = recipe.features[lesson.name]
        cost = _milliseconds(lesson.start.architecture if lesson.start else "", features.size)
        for at, step in enumerate(dataset.steps):
            rows = with_targets(dataset.part("train"), step)
            views = sum(len(fit) for fit, _ in folds(dataset, recipe, at, rows))
            total += views * recipe.training.max_epochs * cost
    return total * _TRAINING_FACTOR / (gpus * _GPU_FACTOR or cores) / 1000


def in_words(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"
