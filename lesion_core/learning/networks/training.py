"""Carrying out a training task on a worker, and pinning its networks in the workspace."""

from typing import cast

import numpy as np

from lesion_core.catalog import sources
from lesion_core.catalog.masks import Mask
from lesion_core.encoders.weights import locate
from lesion_core.errors import LesionError, MissingResults, UnreadableImage
from lesion_core.extraction.compute import ImageCache
from lesion_core.extraction.tables import read_outlines
from lesion_core.extraction.trained import ARTIFACT, TrainedNetwork, TrainingResult
from lesion_core.imaging.decode import decode_mask
from lesion_core.imaging.views import resize
from lesion_core.learning.networks.disk_array import DiskArray
from lesion_core.learning.networks.task import TrainingTask, store_weights
from lesion_core.machine.gpus import device
from lesion_core.machine.processes import map_ahead
from lesion_core.recipes.encoder_names import EDGES
from lesion_core.recipes.imaging import EDGE_SIZE
from lesion_core.store.workspace import Workspace


def train_networks(task: TrainingTask, threads: int = 1) -> None:
    import torch

    from lesion_core.learning.networks.finetune import fit_networks, source_size

    torch.set_num_threads(threads)
    workspace = Workspace(task.workspace)
    if task.masks is None:
        contents = list(dict.fromkeys(task.dataset.part("train", "validation")["content"]))
        views = _views(task, workspace, contents, source_size(task), threads)
        positions = {content: position for position, content in enumerate(contents)}
        networks, notes = fit_networks(task, workspace, lambda content: views[positions[content]])
    else:
        contents, notes = list(task.masks), []
        networks = [_fit_edges(task, workspace, task.masks, threads)]
    keys = {role: list(keys) for role, keys in task.seen.keys.items()}
    result = TrainingResult(networks=networks, notes=notes, contents=contents, group_keys=keys)
    workspace.store_artifact(ARTIFACT, task.key, "npz", result.to_bytes())
    workspace.remove(f"artifacts/checkpoints-{task.key}")


def _views(
    task: TrainingTask,
    workspace: Workspace,
    contents: list[str],
    size: tuple[int, int],
    threads: int,
) -> DiskArray:
    """The unaugmented view of each image."""
    spec = task.view.outline
    outlines = read_outlines(workspace, spec.key) if spec else {}
    if spec and not outlines.keys() >= set(contents):
        raise MissingResults("Outlines of training images are missing or damaged.")

    def view(content: str) -> np.ndarray:
        known = {spec.key: outlines[content]} if spec else None
        return ImageCache(task.files[content], known).view(task.view, size)

    return DiskArray(map_ahead(view, contents, threads, 64), (*size, 3), np.uint8)


def _fit_edges(
    task: TrainingTask, workspace: Workspace, masks: dict[str, Mask], threads: int
) -> TrainedNetwork:
    from lesion_core.imaging.edges import fit_edges

    size = (EDGE_SIZE, EDGE_SIZE)

    def target(mask: Mask) -> np.ndarray:
        try:
            return resize(decode_mask(sources.read(*mask)) * np.uint8(255), size) > 127
        except UnreadableImage as error:
            raise LesionError(f"The mask {sources.url_of(*mask)} is unusable: {error}") from error

    targets = DiskArray(map(target, masks.values()), size, bool)
    assert task.start
    network = fit_edges(
        # It only takes their length, and batches of rows.
        cast(np.ndarray, _views(task, workspace, list(masks), size, threads)),
        cast(np.ndarray, targets),
        backbone=locate(task.start, [workspace.weights.url]),
        epochs=task.recipe.segmentation.edge_epochs,
        seed=task.recipe.training.seed,
        device=device(),
    )
    return TrainedNetwork(weights=store_weights(workspace, EDGES, network))
