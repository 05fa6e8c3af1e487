"""Writing each image's mask, and its lesion region, at the image's own size."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lesion_core.catalog.listing import Failure, File, ids_of
from lesion_core.encoders.spec import FACTS, Extraction, OutlineSpec
from lesion_core.errors import LesionError
from lesion_core.extraction.compute import ChangedFile, ImageCache
from lesion_core.extraction.gather import gather
from lesion_core.extraction.specs import Specs
from lesion_core.imaging.contour import rasterize
from lesion_core.imaging.decode import decode
from lesion_core.imaging.enhance import enhance
from lesion_core.imaging.segment import Outline
from lesion_core.machine.limits import cores
from lesion_core.machine.processes import map_ahead
from lesion_core.recipes.imaging import Imaging
from lesion_core.recipes.loading import Changes, parse_recipe
from lesion_core.store.folder import Folder
from lesion_core.store.guard import Inputs, objection, require_writable
from lesion_core.store.locations import Location, absolute, is_within
from lesion_core.store.setup import Setup, StoredSetup
from lesion_core.store.workspace import Workspace
from lesion_core.use.outputs import claim_by_content, inputs_of, is_marked_png, marked_png
from lesion_core.use.prediction import Images, Progress, find_images


class _Target(NamedTuple):
    file: File
    image: str
    names: list[str]  # of the mask and, if it is wanted, the lesion region


def segment(
    images: Images,
    output: Location,
    workspace: Location | None = None,
    *,
    roi: bool = False,
    recipe: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Write each image's mask as `ID_segmentation.png`, as `lesion segment` does.

    Parameters
    ----------
    images
        Folders, zips, files or `s3://` URLs: one, or a list.
    output
        The folder for the masks.
    workspace
        A workspace whose settings, edge network and stored outlines are used.
    roi
        Also write each lesion's region, in `roi/`.
    recipe, settings
        A recipe to take the settings from, and changes to them, as for `run`.
    overwrite
        Replace masks that Lesionflow did not write, or that were edited.
    progress
        A function that is called with the number of images done, and of all.

    Returns
    -------
    dict
        `images` (a count), `output`, `doubtful` (the images whose mask is the whole field of
        view, with the reason) and `failed`.

    Examples
    --------
    >>> lesionflow.segment("new-images", "masks", roi=True)["doubtful"]
    """
    store = None if workspace is None else Workspace(workspace)
    setup = StoredSetup(store).value if store else Setup()
    chosen = parse_recipe(Changes.of(recipe, settings=settings).apply(setup.recipe))
    stored = store and Specs(store, chosen, setup.weights, bool(setup.masks)).outline()
    spec = stored or OutlineSpec(size=chosen.imaging.size, segmentation=chosen.segmentation)
    files, failed = find_images(images)
    targets = [
        _Target(file, image, _names(image)[: 1 + roi])
        for file, image in zip(files, ids_of(files), strict=True)
    ]
    painter = _Painter(spec, chosen.imaging, store)
    inputs = inputs_of(files, store) | _closed_folders(absolute(output), files, store, setup)
    folder = _checked(
        Folder(output, claim_by_content(is_marked_png, inputs, overwrite)), targets, painter
    )

    def write(name: str, pixels: np.ndarray) -> None:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        folder.write(name, marked_png(file.getvalue()), durable=False)

    doubtful, done = [], 0
    for result in painter.paint(targets, write):
        if isinstance(result, Failure):
            failed.append(result)
            continue
        image, doubt = result
        doubtful += [{"image": image, "reason": doubt}] if doubt else []
        done += 1
        if progress:
            progress(done, len(files))
    if not done:
        raise LesionError(f"No image can be used. {failed[0].path}: {failed[0].reason}.")
    failures = [failure._asdict() for failure in failed]
    return {"images": done, "output": folder.url, "doubtful": doubtful, "failed": failures}


@dataclass(frozen=True)
class _Painter:
    spec: OutlineSpec
    imaging: Imaging
    workspace: Workspace | None

    def paint(
        self, targets: Sequence[_Target], use: Callable[[str, np.ndarray], None]
    ) -> Iterator[tuple[str, str | None] | Failure]:
        """Pass each picture to `use`, and give each image's id and doubt."""

        def one(task: tuple[int, dict[str, Any], Outline]) -> tuple[str, str | None] | Failure:
            (file, image, names), facts, outline = targets[task[0]], *task[1:]
            mask = rasterize(outline.contour, (facts["height"], facts["width"]))
            use(names[0], mask * np.uint8(255))
            if names[1:] and mask.any():
                try:
                    pixels = decode(ImageCache(file).data).pixels
                except ChangedFile as error:
                    return Failure(file.url, error.cause)
                box = np.ix_(mask.any(1), mask.any(0))
                use(names[1], enhance(pixels, self.imaging)[box] * mask[box][..., None])
            return image, outline.doubt

        files, key = [target.file for target in targets], self.spec.key
        search_paths = [self.workspace.weights.url] if self.workspace else []
        for chunk in gather(files, Extraction(outlines=(self.spec,)), search_paths, self.workspace):
            yield from chunk.failed
            tasks = zip(chunk.indices, chunk.results[FACTS], chunk.results[key], strict=True)
            yield from map_ahead(one, tasks, min(cores(), 4), 8)


def _names(image: str) -> list[str]:
    # A zip's member, or a full path as the id, must not lead out of the folder.
    name = "/".join(part for part in image.split("/") if part not in ("", ".", ".."))
    return [f"{name}_segmentation.png", f"roi/{name}_roi.png"]


def _closed_folders(
    output: str, files: Sequence[File], workspace: Workspace | None, setup: Setup
) -> Inputs:
    """Where new pictures would later be read: as experts' masks, or as images."""
    sources, masks = {file.source for file in files}, []
    if workspace:
        sources |= {url for place in setup.sources for url in place.candidates(workspace)}
        masks = [url for place in setup.masks for url in place.candidates(workspace)]
    return Inputs(folders=(*masks, *(url for url in sources if is_within(url, f"{output}/roi"))))


def _checked(folder: Folder, targets: Sequence[_Target], painter: _Painter) -> Folder:
    """Refuse before anything is written. A file with the very pixels that it would get is ours."""
    claim, same = folder.claim, set[str]()
    foreign = [t for t in targets if any(objection(folder.url_of(n), claim) for n in t.names)]

    def compare(name: str, pixels: np.ndarray) -> None:
        url = folder.url_of(name)
        if objection(url, claim) and _holds(folder, name, pixels):
            same.add(url)
        require_writable(url, widened)

    widened = replace(claim, is_ours=lambda url: url in same or claim.is_ours(url))
    for some in (foreign[:1], foreign[1:]):  # the first one usually settles it
        list(painter.paint(some, compare))
    return Folder(folder.url, widened)


def _holds(folder: Folder, name: str, pixels: np.ndarray) -> bool:
    try:
        with Image.open(io.BytesIO(folder.read(name)), formats=["PNG"]) as image:
            return image.size == pixels.shape[1::-1] and np.array_equal(np.asarray(image), pixels)
    except (OSError, Image.DecompressionBombError):
        return False
