"""The page that `lesion predict --report` writes: why the model said what it said."""

from typing import Any

import cv2
import numpy as np

from lesion_core.catalog.listing import File
from lesion_core.errors import UnreadableFile, UnreadableImage
from lesion_core.extraction.compute import Extractor, ImageCache
from lesion_core.imaging.enhance import enhance
from lesion_core.imaging.views import resize, view
from lesion_core.learning.fitted import fuse
from lesion_core.learning.maths import squared_distances, unit_rows
from lesion_core.machine.limits import cores
from lesion_core.recipes.imaging import Imaging
from lesion_core.report.pages import render, thumbnail
from lesion_core.store.guard import Inputs
from lesion_core.store.locations import Location, absolute
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import Workspace
from lesion_core.use.model import Model
from lesion_core.use.outputs import FLAGS, OutputFile, is_explanations
from lesion_core.use.prediction import Predictions, Progress
from lesion_core.use.snapshot import Snapshot

MOST_IMAGES = 100
_GRID, _SIMILAR, _NO_INPUTS = 4, 4, Inputs()
_FAINT = 0.1  # in log odds: a map of smaller changes stays dim


def page_beside(table: Location, overwrite: bool, inputs: Inputs = _NO_INPUTS) -> OutputFile:
    """The page that goes with a table of predictions."""
    url = absolute(table).removesuffix(".csv") + ".html"
    return OutputFile(url, is_explanations, inputs, overwrite)


def explanation_page(predictions: Predictions, progress: Progress | None = None) -> bytes:
    workspace = predictions.workspace
    model, columns = predictions.model, predictions.columns()
    extractor = Extractor(model.extraction, [model.folder.url], cores())
    extractor.load(model.extraction.encoders)
    library = _Library(model, workspace) if workspace else None
    probabilities = np.column_stack(list(columns.values())[2 : 2 + len(model.classes)])
    files, decisions, cards = predictions.files[:MOST_IMAGES], predictions.answer.decisions, []
    for index, file in enumerate(files):
        cache = ImageCache(file)
        outlines = [extractor.outline(cache, spec) for spec in model.extraction.outlines]
        raw = cache.picture(model.extraction.features[0].view.imaging.size).pixels
        values = _features(extractor, cache, [raw, *_blurred(raw)])
        support = model.rule.adjusted(model.scores(values))[:, decisions[index]]
        odds = support - np.log1p(-np.exp(support).clip(max=1 - 1e-12))
        flags = [
            name.replace("_", " ") for name in FLAGS if name in columns and columns[name][index]
        ]
        cards.append(
            {
                "image": predictions.ids[index],
                "prediction": columns["prediction"][index],
                "flags": flags + [f"doubtful mask: {doubt}" for _, doubt in outlines if doubt],
                "probabilities": sorted(
                    zip(model.classes, probabilities[index], strict=True), key=lambda pair: -pair[1]
                ),
                "pictures": {
                    "contour": thumbnail(raw, outlines[0].contour if outlines else None),
                    "regions that drove it": thumbnail(_heat(raw, odds[0] - odds[1:])),
                },
                "similar": library.similar(values) if library else [],
            }
        )
        if progress:
            progress(index + 1, len(files))
    return render("predictions.html", model=model, cards=cards, total=len(predictions.files))


def _windows(shape: tuple[int, ...]) -> np.ndarray:
    """Soft, overlapping patches that cover the image."""
    centres = (np.arange(_GRID) + 0.7) / (_GRID + 0.4)
    rows, columns = (
        np.exp(-((((np.arange(side) + 0.5) / side - centres[:, None]) * _GRID / 0.7) ** 4))
        for side in shape[:2]
    )
    return np.einsum("ar,bc->abrc", rows, columns).reshape(-1, *shape[:2]).astype(np.float32)


def _blurred(image: np.ndarray) -> list[np.ndarray]:
    """The image with each patch in turn blurred away. A grey box would be a lesion of its own."""
    size = image.shape[:2]
    soft = resize(cv2.GaussianBlur(resize(image, (32, 32)), (0, 0), 3), size)
    return [cv2.blendLinear(soft, image, window, 1 - window) for window in _windows(size)]


def _features(
    extractor: Extractor, cache: ImageCache, images: list[np.ndarray]
) -> dict[str, np.ndarray]:
    values = {}
    for key, spec in extractor.features.items():
        settings = spec.view
        contour = cache.outlines[settings.outline.key].contour if settings.outline else None
        shown = (enhance(i, settings.imaging) if settings.enhanced else i for i in images)
        pixels = np.stack([view(i, settings.kind, spec.encoder.size, contour) for i in shown])
        values[key] = extractor.encode(spec, pixels)
    return values


def _heat(image: np.ndarray, drops: np.ndarray) -> np.ndarray:
    windows = _windows(image.shape)
    heat = np.tensordot(drops.clip(0), windows, 1) / (windows.sum(0) + 0.05)
    heat = (255 * heat / max(heat.max(), _FAINT)).astype(np.uint8)
    colours = cv2.cvtColor(cv2.applyColorMap(heat, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    return cv2.addWeighted(image, 0.5, colours, 0.5, 0)


class _Library:
    """The workspace's images that the model trained on, in the model's own reduced features."""

    def __init__(self, model: Model, workspace: Workspace) -> None:
        snapshot = Snapshot.read(workspace)
        self.keys, self.inputs = model.keys, model.parameters.members[0].steps[0].inputs
        sets = {i.id: ResultSet(workspace.results(self.keys[i.features])) for i in self.inputs}
        images = snapshot.catalog().images.assign(file=snapshot.collection.listing.files)
        images = images.drop_duplicates("content")
        trained = model.seen.has_seen(images["content"].tolist(), roles=["train"])
        stored = [all((c, 0) in s.index() for s in sets.values()) for c in images["content"]]
        self.images = images[trained & stored]
        rows = [(content, 0) for content in self.images["content"]]
        self.values = fuse(self.inputs, lambda i: sets[i.id].values(rows, i.reducer.transform))

    def similar(self, values: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        if self.images.empty:
            return []
        query = fuse(self.inputs, lambda i: i.reducer.transform(values[self.keys[i.features]][:1]))
        order = np.argsort(squared_distances(query, unit_rows(self.values))[0])[:_SIMILAR]
        rows = self.images.iloc[order].to_dict("records")
        return [row | {"picture": _picture(row["file"])} for row in rows]


def _picture(file: File) -> str:
    try:
        return thumbnail(ImageCache(file).picture(Imaging().size).pixels)
    except (UnreadableImage, UnreadableFile):
        return ""
