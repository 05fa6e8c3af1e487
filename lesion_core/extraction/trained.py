"""The records of the networks that a workspace has trained."""

import numpy as np

from lesion_core.catalog.identity import Seen
from lesion_core.store.record import Record, stored_as
from lesion_core.store.weights import Weights
from lesion_core.store.workspace import Workspace

ARTIFACT = "lessons"  # the folder's name in the workspace format


class TrainedNetwork(Record):
    """The edge network has only its weights."""

    weights: Weights
    head: tuple[np.ndarray, np.ndarray] | None = None  # the last layer's weight and bias
    branches: list[str] | None = None
    epochs: int | None = None


class TrainingResult(Record):
    """What one training task made: a network for each step of the tree of classes."""

    networks: list[TrainedNetwork] = stored_as("steps")
    notes: list[str]
    contents: list[str]  # of the images that it read
    group_keys: dict[str, list[str]] = stored_as("exposure")  # of their groups, by role

    @property
    def seen(self) -> Seen:
        return Seen(self.group_keys)


def read_trained(workspace: Workspace, key: str) -> TrainingResult | None:
    data = workspace.artifact(ARTIFACT, key)
    return None if data is None else TrainingResult.from_bytes(data)


def all_trained(workspace: Workspace) -> dict[str, TrainingResult]:
    keys = (workspace / f"artifacts/{ARTIFACT}").names()
    return {key: result for key in keys if (result := read_trained(workspace, key))}
