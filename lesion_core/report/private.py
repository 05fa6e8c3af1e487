"""The page for the data's owner: the pictures and file names that the report leaves out."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lesion_core.catalog.fingerprint import as_array, near_pairs
from lesion_core.errors import UnreadableFile, UnreadableImage
from lesion_core.extraction.compute import ImageCache
from lesion_core.extraction.tables import read_outlines
from lesion_core.imaging.contour import area
from lesion_core.imaging.views import view
from lesion_core.report.pages import render, thumbnail
from lesion_core.store.folder import Folder
from lesion_core.store.packing import pack, unpack
from lesion_core.use.model import Model
from lesion_core.use.prediction import predict_files

if TYPE_CHECKING:
    from lesion_core.pipeline.study import Study

PAGE = "private.html"
_PICTURES, _LINES, _SCORED = 12, 500, 2000


def write_private_page(study: "Study", folder: Folder) -> None:
    images = study.images.drop_duplicates("content").set_index("content", drop=False)
    files = {file.content: file for file in study.job.files}
    spec = study.specs.outline()
    outlines = read_outlines(study.workspace, spec.key) if spec else {}
    settings = study.recipe.imaging

    def card(content: str, remark: str = "") -> dict[str, Any]:
        cache, pictures = ImageCache(files[content]), {}
        try:
            raw, enhanced = cache.picture(settings.size).pixels, cache.enhanced(settings)
            pictures = {"original": thumbnail(raw), "enhanced": thumbnail(enhanced)}
            if content in outlines:
                contour = outlines[content].contour
                pictures["contour"] = thumbnail(raw, contour)
                pictures["lesion region"] = thumbnail(view(enhanced, "masked", (200, 200), contour))
        except (UnreadableImage, UnreadableFile):
            remark += " (The file cannot be read now.)"
        row = images.loc[content]
        return {
            "image": row["image"],
            "label": row["label"],
            "remark": remark,
            "pictures": pictures,
        }

    outlined = [content for content in images.index if content in outlines]
    doubtful = [content for content in outlined if outlines[content].doubt]
    ragged = sorted(
        set(outlined) - set(doubtful), key=lambda c: (_roundness(outlines[c].contour), c)
    )
    worst = (doubtful[: _PICTURES // 2] + ragged)[:_PICTURES]
    spread = images.iloc[np.argsort(images.groupby("label").cumcount(), kind="stable")[:_PICTURES]]
    failed, duplicates = study.job.failed, _duplicates(study)
    mistakes = study.workspace.cached(
        "mistakes", study.evaluated_id(), "npz", lambda: pack(_mistakes(study))
    )
    page = render(
        PAGE,
        model=study.model_id(),
        gallery=[card(content) for content in spread.index],
        doubtful=len(doubtful),
        masks=[card(content, outlines[content].doubt or "a ragged outline") for content in worst],
        mistakes=[card(content, remark) for content, remark in unpack(mistakes)],
        duplicates=duplicates,
        failed=failed,
        skipped=study.job.listing.skipped,
        notes=study.job.catalog.notes,
        lines=_LINES,
    )
    folder.write(PAGE, page)


def _roundness(contour: np.ndarray) -> float:
    length = np.linalg.norm(contour - np.roll(contour, 1, axis=0), axis=1).sum()
    return float(area(contour) / max(length**2, 1e-9))


def _mistakes(study: "Study") -> list[tuple[str, str]]:
    """The test images that were called wrongly with the most confidence."""
    model = Model(study.workspace.models.url_of(study.evaluated_id()))
    test = study.dataset.part("test")[:_SCORED]
    predictions = predict_files(model, study.files_of(test), None, study.workspace)
    given, labels, found = (
        predictions.answer,
        dict(zip(test["content"], test["label"], strict=True)),
        [],
    )
    for file, called, chances in zip(predictions.files, *given[:2], strict=True):
        if model.classes[called] != labels[file.content]:
            remark = f"called {model.classes[called]}, at {chances[called]:.2f}"
            found.append((-chances[called], file.content, remark))
    return [(content, remark) for _, content, remark in sorted(found)[:_PICTURES]]


def _duplicates(study: "Study") -> list[tuple[Any, Any, str]]:
    images = study.images[study.images["content"].isin(list(study.fingerprints))]
    prints = as_array([study.fingerprints[content] for content in images["content"]])
    rows = images[["url", "label", "content"]].to_dict("records")
    return [
        (a, b, "the same bytes" if a["content"] == b["content"] else "near-identical")
        for a, b in ((rows[first], rows[second]) for first, second in near_pairs(prints))
    ]
