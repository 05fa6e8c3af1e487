"""Running fitted reducers, classifiers and trees. They are plain arrays, so a saved model
outlives library versions, cannot run code, and starts without scikit-learn or torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

Fitted = dict[str, Any]
Transform = Callable[[np.ndarray], np.ndarray]
Reader = Callable[[Fitted], np.ndarray]  # the reduced rows of an input: a `key` and a `reducer`

_CHUNK = 1024
FLOOR = 1e-3  # no vote count is a proof


def softmax(scores: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(scores))


def log_softmax(scores: np.ndarray) -> np.ndarray:
    scores = scores - scores.max(1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(1, keepdims=True))


def squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    distances = (-2 * rows) @ others.T
    distances += np.einsum("ij,ij->i", rows, rows)[:, None]
    distances += np.einsum("ij,ij->i", others, others)
    return np.maximum(distances, 0, out=distances)


def radial(rows: np.ndarray, others: np.ndarray, gamma: float) -> np.ndarray:
    kernel = squared_distances(rows, others)
    kernel *= -gamma
    return np.exp(kernel, out=kernel)


def unit_rows(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)


def nearest(rows: np.ndarray, others: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the indices of its nearest others, in no order, and their squared distances."""
    distances = squared_distances(rows, others)
    count = min(count, len(others))
    indices = np.argpartition(distances, count - 1, axis=1)[:, :count]
    return indices, np.take_along_axis(distances, indices, 1)


def reduce(reducer: Fitted, values: np.ndarray) -> np.ndarray:
    if "columns" in reducer:
        values = values[:, reducer["columns"]]
    if "mean" in reducer:
        values = values - reducer["mean"]
        values /= reducer["scale"]
    if "components" in reducer:
        values = values @ reducer["components"]
    if "embedding" in reducer:  # a row lands where its neighbours lie
        indices, _ = nearest(values, reducer["reference"], 10)
        values = np.median(reducer["embedding"][indices], axis=1)
    return values.astype(np.float32, copy=False)


def classify(classifier: Fitted, values: np.ndarray) -> np.ndarray:
    """Log probabilities over the step's branches, for classes that are equally common."""
    run = _KINDS[classifier["kind"]](classifier)
    scores = [run(values[at : at + _CHUNK]) for at in range(0, len(values), _CHUNK)]
    out = np.full((len(values), classifier["branches"]), -20.0)  # a branch without training rows
    out[:, classifier["targets"]] = log_softmax(np.concatenate(scores))
    return out


def fuse(inputs: list[Fitted], read: Reader) -> np.ndarray:
    """The feature sets side by side, each reduced to about the same length."""
    parts = [read(part) for part in inputs]
    fused = np.hstack(parts)
    fused /= np.float32(np.sqrt(len(parts)))
    return fused


def step_scores(steps: list[Fitted], read: Reader) -> list[np.ndarray]:
    return [classify(step["classifier"], fuse(step["inputs"], read)) for step in steps]


def class_scores(steps: list[Fitted], scores: list[np.ndarray]) -> np.ndarray:
    """Log probabilities over the final classes: the product along each class's path.

    Each step was fitted on equal branches, so a branch is weighted by its count of classes.
    """
    out = np.zeros((len(scores[0]), sum(map(len, steps[0]["classes"]))))
    for step, own in zip(steps, scores, strict=True):
        own = log_softmax(own + np.log([len(classes) for classes in step["classes"]]))
        for branch, classes in enumerate(step["classes"]):
            out[:, classes] += own[:, [branch]]
    return out


def _layers(classifier: Fitted) -> Transform:
    def run(values: np.ndarray) -> np.ndarray:
        for weight, bias in classifier["layers"][:-1]:
            values = np.maximum(values @ weight + bias, 0)
        weight, bias = classifier["layers"][-1]
        return _both_sides(values @ weight + bias)

    return run


def _kernel(classifier: Fitted) -> Transform:
    def run(values: np.ndarray) -> np.ndarray:
        values = unit_rows(values) if classifier.get("angles") else values
        kernel = radial(values, classifier["support"], classifier["gamma"])
        return _both_sides(kernel @ classifier["weight"] + classifier["bias"])

    return run


def _neighbours(classifier: Fitted) -> Transform:
    def run(values: np.ndarray) -> np.ndarray:
        indices, _ = nearest(values, classifier["rows"], classifier["k"])
        votes = classifier["votes"][indices].sum(1)
        return np.log(votes / votes.sum(1, keepdims=True) + 1 / (2 * classifier["k"]))

    return run


def _forest(classifier: Fitted) -> Transform:
    children, feature = classifier["children"], classifier["feature"]

    def run(values: np.ndarray) -> np.ndarray:
        rows = np.arange(len(values))[:, None]
        nodes = np.tile(classifier["roots"], (len(values), 1))
        for _ in range(classifier["depth"]):  # a leaf is its own child
            right = values[rows, feature[nodes]] > classifier["threshold"][nodes]
            nodes = children[nodes, right.view(np.int8)]
        return np.log(classifier["shares"][nodes].mean(1) + FLOOR)

    return run


def _estimator(classifier: Fitted) -> Transform:
    from lesion_core.learning.estimators import load

    score = load(classifier)
    return lambda values: _both_sides(score(values))


def _both_sides(scores: np.ndarray) -> np.ndarray:
    """One sigmoid's input as the scores of two classes."""
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


_KINDS = {
    "layers": _layers,
    "kernel": _kernel,
    "neighbours": _neighbours,
    "forest": _forest,
    "estimator": _estimator,
}
