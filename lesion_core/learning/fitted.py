"""Fitted reducers, classifiers and systems.

They hold plain arrays. So a saved model outlives library versions, cannot run code, and predicts
without importing scikit-learn or torch.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from lesion_core.learning.maths import FLOOR, log_softmax, nearest, rbf_kernel, unit_rows
from lesion_core.store.record import Record, stored_as

_CHUNK = 1024


class Reducer(Record):
    """Selects columns, standardises, projects and embeds. It skips the steps that it lacks."""

    columns: np.ndarray | None = None
    mean: np.ndarray | None = None
    scale: np.ndarray | None = None
    components: np.ndarray | None = None
    reference: np.ndarray | None = None  # the projected training rows of a t-SNE map
    embedding: np.ndarray | None = None  # their places on that map

    @property
    def width(self) -> int:
        last = (self.embedding, self.components, self.mean)
        return next(array for array in last if array is not None).shape[-1]

    def transform(self, values: np.ndarray) -> np.ndarray:
        if self.columns is not None:
            values = values[:, self.columns]
        if self.mean is not None and self.scale is not None:
            values = values - self.mean
            values /= self.scale
        if self.components is not None:
            values = values @ self.components
        if self.embedding is not None and self.reference is not None:
            values = np.median(self.embedding[nearest(values, self.reference, 10)], axis=1)
        return values.astype(np.float32, copy=False)


class Classifier(Record):
    """Chooses among the branches of one step. `targets` are those that had training rows."""

    branches: int = 0
    targets: np.ndarray | list[int] = Field(default_factory=list)

    def log_probabilities(self, values: np.ndarray) -> np.ndarray:
        """A column for each branch, as if the branches were equally common."""
        starts = range(0, len(values), _CHUNK)
        scores = np.concatenate([self._scores(values[start : start + _CHUNK]) for start in starts])
        if scores.shape[1] == 1:  # the input of a sigmoid
            scores = np.hstack([np.zeros_like(scores), scores])
        result = np.full((len(values), self.branches), -20.0)
        result[:, self.targets] = log_softmax(scores)
        return result

    def _scores(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class DenseLayers(Classifier):
    """Logistic regression, a multilayer perceptron, or a trained network's last layer."""

    kind: Literal["layers"] = "layers"
    layers: list[list[np.ndarray]]  # the weight and bias of each

    def _scores(self, values: np.ndarray) -> np.ndarray:
        for weight, bias in self.layers[:-1]:
            values = np.maximum(values @ weight + bias, 0)
        weight, bias = self.layers[-1]
        return values @ weight + bias


class KernelMachine(Classifier):
    """Kernel ridge regression or an SVM. With `angles`, rows are scaled to unit length first."""

    kind: Literal["kernel"] = "kernel"
    gamma: float
    support: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | float = 0
    angles: bool = False

    def _scores(self, values: np.ndarray) -> np.ndarray:
        values = unit_rows(values) if self.angles else values
        return rbf_kernel(values, self.support, self.gamma) @ self.weight + self.bias


class NearestNeighbours(Classifier):
    kind: Literal["neighbours"] = "neighbours"
    k: int
    rows: np.ndarray
    votes: np.ndarray

    def _scores(self, values: np.ndarray) -> np.ndarray:
        votes = self.votes[nearest(values, self.rows, self.k)].sum(1)
        return np.log(votes / votes.sum(1, keepdims=True) + 1 / (2 * self.k))


class Forest(Classifier):
    """All trees' nodes in flat arrays. A leaf is its own child."""

    kind: Literal["forest"] = "forest"
    roots: np.ndarray
    depth: int
    children: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    shares: np.ndarray

    def _scores(self, values: np.ndarray) -> np.ndarray:
        rows, nodes = np.arange(len(values))[:, None], np.tile(self.roots, (len(values), 1))
        for _ in range(self.depth):
            right = values[rows, self.feature[nodes]] > self.threshold[nodes]
            nodes = self.children[nodes, right.view(np.int8)]
        return np.log(self.shares[nodes].mean(1) + FLOOR)


class Estimator(Classifier):
    """A scikit-learn classifier, with `answers` for `probe` to check other versions by."""

    kind: Literal["estimator"] = "estimator"
    skops: np.ndarray
    probe: np.ndarray | None = None
    answers: np.ndarray | None = None

    @cached_property
    def _scorer(self) -> Callable[[np.ndarray], np.ndarray]:
        from lesion_core.learning.estimators import load

        return load(self.skops.tobytes(), self.probe, self.answers)

    def _scores(self, values: np.ndarray) -> np.ndarray:
        return self._scorer(values)


AnyClassifier = DenseLayers | KernelMachine | NearestNeighbours | Forest | Estimator


class Input(Record):
    """One set of stored features and its reducer. Equal inputs have the same `id`."""

    id: str
    features: str = stored_as("key")
    reducer: Reducer = Reducer()


Reader = Callable[[Input], np.ndarray]  # gives the reduced rows of an input


def fuse(inputs: Sequence[Input], read: Reader) -> np.ndarray:
    """Concatenate the reduced sets, which each have rows of about unit length."""
    fused = np.hstack(list(map(read, inputs)))
    fused /= np.float32(np.sqrt(len(inputs)))
    return fused


class FittedStep(Record):
    """One step of a tree of classes. `classes` has the final classes below each branch."""

    inputs: list[Input]
    classifier: Annotated[AnyClassifier, Field(discriminator="kind")]
    classes: list[list[int]]


class FittedSystem(Record):
    steps: list[FittedStep]
    notes: list[str] = Field(default_factory=list)
    weight: float = 1  # in an ensemble

    def scores(self, read: Reader) -> np.ndarray:
        by_step = [
            step.classifier.log_probabilities(fuse(step.inputs, read)) for step in self.steps
        ]
        return class_scores([step.classes for step in self.steps], by_step)


def class_scores(tree: Sequence[list[list[int]]], by_step: Sequence[np.ndarray]) -> np.ndarray:
    """Log probabilities of the final classes: the sum along each class's path through the tree.

    Each step was fitted on equal branches, so a branch is weighted by its number of classes.
    """
    result = np.zeros((len(by_step[0]), sum(map(len, tree[0]))))
    for branches, scores in zip(tree, by_step, strict=True):
        scores = log_softmax(scores + np.log([len(classes) for classes in branches]))
        for branch, classes in enumerate(branches):
            result[:, classes] += scores[:, [branch]]
    return result
