"""A training task: all that a worker needs to train the networks of one stage."""

from dataclasses import dataclass
from typing import Any

from lesion_core.catalog.identity import Seen
from lesion_core.catalog.listing import File
from lesion_core.catalog.masks import Mask
from lesion_core.encoders.spec import ViewSpec
from lesion_core.encoders.weights import add_to_cache
from lesion_core.learning.dataset import Dataset
from lesion_core.recipes.schema import Recipe
from lesion_core.store.weights import Weights, file_name
from lesion_core.store.workspace import Workspace


@dataclass(frozen=True)
class TrainingTask:
    key: str
    name: str  # of the set of features, or "edges"
    workspace: str
    recipe: Recipe
    dataset: Dataset
    view: ViewSpec
    start: Weights | None
    files: dict[str, File]  # by content
    seen: Seen
    masks: dict[str, Mask] | None = None  # by content, for the edge network only


def store_weights(workspace: Workspace, architecture: str, network: Any) -> Weights:
    from lesion_core.encoders.networks import to_bytes

    data = to_bytes(network.state_dict(), getattr(network, "overrides", None))
    weights = add_to_cache(architecture, data)
    workspace.weights.write(file_name(weights), data)
    return weights
