"""Learned stages: networks trained on the training lesions, and pinned in the workspace."""

import os
import posixpath
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd

from lesion_core.catalog import sources
from lesion_core.catalog.listing import File
from lesion_core.catalog.vocabulary import match_key
from lesion_core.encoders.spec import ViewSpec
from lesion_core.encoders.weights import locate, remember
from lesion_core.errors import LesionError, MissingResults, UnreadableImage
from lesion_core.learning.dataset import Dataset
from lesion_core.machine.folders import scratch_folder
from lesion_core.machine.gpus import device
from lesion_core.machine.processes import map_ahead
from lesion_core.recipes.encoder_names import EDGES
from lesion_core.recipes.imaging import EDGE_SIZE
from lesion_core.recipes.schema import Recipe
from lesion_core.store.packing import pack
from lesion_core.store.weights import Weights, file_name
from lesion_core.store.workspace import Workspace

Mask = tuple[str, str]  # source and path
_FEWEST_MASKS, _MOST_MASKS = 10, 20_000


@dataclass(frozen=True)
class Lesson:
    """What a worker needs to learn one stage. `masks` is given for the edge network only."""

    key: str
    name: str
    workspace: str
    recipe: Recipe
    dataset: Dataset
    view: ViewSpec
    start: Weights | None
    files: dict[str, File]
    exposure: dict[str, list[str]]
    masks: dict[str, Mask] | None = None


class DiskArray:
    """Arrays of one shape in a scratch file, read by position. The file is not mapped: mapped
    pages count as the process's own memory, and Dask or SLURM would kill it for them."""

    def __init__(self, arrays: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type) -> None:
        self._row, self._length = np.dtype((dtype, shape)), 0
        self._file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for array in arrays:
            self._file.write(array.tobytes())
            self._length += 1
        self._file.flush()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | np.ndarray) -> np.ndarray:
        if isinstance(index, np.ndarray):
            return np.stack([self[position] for position in index.tolist()])
        size = self._row.itemsize
        data = os.pread(self._file.fileno(), size, range(self._length)[index] * size)
        return np.frombuffer(data, self._row)[0]


class _ByContent(Mapping[str, np.ndarray]):
    def __init__(self, contents: list[str], pixels: DiskArray) -> None:
        self._positions = {content: position for position, content in enumerate(contents)}
        self._pixels = pixels

    def __getitem__(self, content: str) -> np.ndarray:
        return self._pixels[self._positions[content]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


def exposure(split: pd.DataFrame) -> dict[str, list[str]]:
    """The hashes of all that a stage learned now would have trained on, or stopped early on."""
    return {
        role: sorted({tie for ties in split["ties"][split["role"] == role] for tie in ties})
        for role in ("train", "validation")
    }


def has_leaked(lesson: dict[str, Any], split: pd.DataFrame) -> bool:
    """Whether a lesion that a pinned stage has seen is now held out, by a user's own split."""
    trained = set(lesson["exposure"]["train"])
    barred = {"validation": trained, "test": trained | set(lesson["exposure"]["validation"])}
    pairs = zip(split["role"], split["ties"], strict=True)
    return any(role in barred and not barred[role].isdisjoint(ties) for role, ties in pairs)


def find_masks(urls: Sequence[str], train: pd.DataFrame) -> dict[str, Mask]:
    """The expert masks of these images, by content."""
    found = {}
    for url in urls:
        scan = sources.scan(url, masks=True)
        for path, reason in scan.unreachable.items():
            raise LesionError(
                f"Some masks are out of reach. {sources.url_of(url, path)}: {reason}."
            )
        for entry in scan.pictures:
            found[sources.MASK_SUFFIX.sub("", match_key(entry.path))] = (url, entry.path)
    stems = pd.Series([posixpath.basename(key) for key in found], dtype=str)
    for stem, alone, mask in zip(
        stems, ~stems.duplicated(False), list(found.values()), strict=True
    ):
        if alone:
            found.setdefault(stem, mask)
    keys = zip(train["content"], map(match_key, train["image"]), strict=True)
    masks = {content: found[key] for content, key in keys if key in found}
    if len(masks) < _FEWEST_MASKS:
        raise LesionError(
            f"Only {len(masks)} training images have a mask in {', '.join(urls)}, and "
            f"{_FEWEST_MASKS} are needed. A mask's name is like "
            f"{train['image'].iloc[0]}_segmentation.png."
        )
    return dict(list(masks.items())[:_MOST_MASKS])


def learn(lesson: Lesson, threads: int = 1) -> None:
    import torch

    torch.set_num_threads(threads)
    workspace = Workspace(lesson.workspace)
    if lesson.masks is None:
        from lesion_core.learning.networks.finetune import fit_networks, source_size

        contents = list(dict.fromkeys(lesson.dataset.part("train", "validation")["content"]))
        pixels = _views(lesson, workspace, contents, source_size(lesson))
        steps, notes = fit_networks(lesson, workspace, _ByContent(contents, pixels))
    else:
        contents, notes = list(lesson.masks), []
        steps = [{"weights": _fit_edges(lesson, workspace, lesson.masks).model_dump()}]
    record = {"steps": steps, "notes": notes, "contents": contents, "exposure": lesson.exposure}
    workspace.store_artifact("lessons", lesson.key, "npz", pack(record))
    workspace.remove(f"artifacts/checkpoints-{lesson.key}")


def store_weights(workspace: Workspace, architecture: str, network: Any) -> Weights:
    from lesion_core.encoders.networks import to_bytes

    data = to_bytes(network.state_dict(), getattr(network, "overrides", None))
    weights = remember(architecture, data)
    workspace.weights.write(file_name(weights), data)
    return weights


def _views(
    lesson: Lesson, workspace: Workspace, contents: list[str], size: tuple[int, int]
) -> DiskArray:
    """The plain view of each image, in a scratch file: they may not fit in memory."""
    import torch

    from lesion_core.extraction.compute import ImageCache
    from lesion_core.extraction.tables import read_outlines

    spec = lesson.view.outline
    outlines = read_outlines(workspace, spec.key) if spec else {}
    if spec and not outlines.keys() >= set(contents):
        raise MissingResults("Outlines of training images are missing or damaged.")

    def view(content: str) -> np.ndarray:
        cache = ImageCache(lesson.files[content], {spec.key: outlines[content]} if spec else None)
        return cache.view(lesson.view, size)

    return DiskArray(map_ahead(view, contents, torch.get_num_threads(), 64), (*size, 3), np.uint8)


def _fit_edges(lesson: Lesson, workspace: Workspace, masks: dict[str, Mask]) -> Weights:
    from lesion_core.imaging.decode import decode_mask
    from lesion_core.imaging.edges import fit_edges
    from lesion_core.imaging.views import resize

    size = (EDGE_SIZE, EDGE_SIZE)

    def target(mask: Mask) -> np.ndarray:
        try:
            return resize(decode_mask(sources.read(*mask)) * np.uint8(255), size) > 127
        except UnreadableImage as error:
            raise LesionError(f"The mask {sources.url_of(*mask)} is unusable: {error}") from error

    targets = DiskArray(map(target, masks.values()), size, bool)
    assert lesson.start
    network = fit_edges(
        # It only takes their length, and batches of rows.
        cast(np.ndarray, _views(lesson, workspace, list(masks), size)),
        cast(np.ndarray, targets),
        backbone=locate(lesson.start, [workspace.weights.url]),
        epochs=lesson.recipe.segmentation.edge_epochs,
        seed=lesson.recipe.training.seed,
        device=device(),
    )
    return store_weights(workspace, EDGES, network)
