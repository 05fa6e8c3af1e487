"""Writing each image's mask, and its lesion region, at the image's own size."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lesion_core.catalog import sources
from lesion_core.catalog.listing import Failure, File, ids_of
from lesion_core.encoders.spec import FACTS, Extraction, OutlineSpec
from lesion_core.errors import LesionError, UnreadableImage
from lesion_core.extraction.gather import gather
from lesion_core.extraction.specs import Specs
from lesion_core.imaging.contour import rasterize
from lesion_core.imaging.decode import decode
from lesion_core.imaging.enhance import enhance
from lesion_core.machine import cores, map_ahead
from lesion_core.recipes.loading import Changes, parse_recipe
from lesion_core.store.folder import Folder, Location, several
from lesion_core.store.setup import StoredSetup
from lesion_core.store.workspace import Workspace
from lesion_core.use.prediction import Progress, find_images


def segment_images(
    images: Sequence[Location] | Location,
    output: Location,
    workspace: Location | None = None,
    *,
    roi: bool = False,
    changes: Changes | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """With a workspace: its settings, its edge network and its stored outlines."""
    store = Workspace(workspace) if workspace else None
    setup = StoredSetup(store).value if store else None
    recipe = parse_recipe((changes or Changes()).apply(setup.recipe if setup else None))
    learned = store and setup and Specs(store, recipe, setup.weights, bool(setup.masks)).outline()
    spec = learned or OutlineSpec(size=recipe.imaging.size, segmentation=recipe.segmentation)
    files, failed = find_images(several(images))
    ids, folder, doubtful, done = ids_of(files), Folder(output), [], 0

    def write(task: tuple[File, str, dict[str, Any], np.ndarray]) -> Failure | None:
        file, name, facts, contour = task
        # A zip's member, or a full path as the id, must not lead out of the folder.
        name = "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
        mask = rasterize(contour, (facts["height"], facts["width"]))
        folder.write(f"{name}_segmentation.png", _png(mask * np.uint8(255)))
        if roi and mask.any():
            try:
                pixels = decode(sources.read(file.source, file.path)).pixels
            except (UnreadableImage, *sources.READ_ERRORS) as error:
                return Failure(file.url, str(error))
            box = np.ix_(mask.any(1), mask.any(0))
            region = enhance(pixels, recipe.imaging)[box] * mask[box][..., None]
            folder.write(f"roi/{name}_roi.png", _png(region))
        return None

    homes = [store.weights.url] if store else []
    for chunk in gather(files, Extraction(outlines=(spec,)), homes, store):
        results = zip(chunk.places, chunk.results[FACTS], chunk.results[spec.key], strict=True)
        tasks = []
        for at, facts, outline in results:
            tasks.append((files[at], ids[at], facts, outline.contour))
            doubtful += [{"image": ids[at], "reason": outline.doubt}] if outline.doubt else []
        failed += chunk.failed + list(filter(None, map_ahead(write, tasks, min(cores(), 4), 8)))
        done += len(tasks)
        if progress:
            progress(done, len(files))
    if not done:
        raise LesionError(f"No image can be used. {failed[0].path}: {failed[0].reason}.")
    failures = [failure._asdict() for failure in failed]
    return {"images": done, "output": folder.url, "doubtful": doubtful, "failed": failures}


def _png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()
