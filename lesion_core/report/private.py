"""The page for the data's owner: the pictures and file names that the report leaves out."""

from typing import Any

import numpy as np
import pandas as pd

from lesion_core.catalog.identity import Fingerprints, copies
from lesion_core.errors import UnreadableFile, UnreadableImage
from lesion_core.extraction.compute import ImageCache
from lesion_core.extraction.tables import read_outlines
from lesion_core.imaging.contour import area
from lesion_core.imaging.views import view
from lesion_core.report.pages import render, thumbnail
from lesion_core.store.folder import Folder
from lesion_core.use.snapshot import Snapshot

PAGE = "private.html"
PICTURES, _LINES = 12, 500


def write_private_page(
    folder: Folder,
    model: str,
    snapshot: Snapshot,
    rows: pd.DataFrame,
    fingerprints: Fingerprints,
    mistakes: list[tuple[str, str]],
) -> None:
    """`rows` are the catalog's usable ones. `mistakes` has a content and a remark for each."""
    images = rows.drop_duplicates("content").set_index("content", drop=False)
    files, settings = {file.content: file for file in snapshot.files}, snapshot.recipe.imaging
    spec = snapshot.specs.outline()
    outlines = read_outlines(snapshot.workspace, spec.key) if spec else {}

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
    worst = (doubtful[: PICTURES // 2] + ragged)[:PICTURES]
    spread = images.iloc[np.argsort(images.groupby("label").cumcount(), kind="stable")[:PICTURES]]
    records = rows[["url", "label", "content"]].to_dict("records")
    pairs = ((records[first], records[second]) for first, second in copies(rows, fingerprints))
    page = render(
        PAGE,
        model=model,
        gallery=[card(content) for content in spread.index],
        doubtful=len(doubtful),
        masks=[card(content, outlines[content].doubt or "a ragged outline") for content in worst],
        mistakes=[card(content, remark) for content, remark in mistakes],
        duplicates=[
            (a, b, "the same bytes" if a["content"] == b["content"] else "near-identical")
            for a, b in pairs
        ],
        failed=snapshot.failed,
        skipped=snapshot.collection.listing.skipped,
        notes=snapshot.catalog().notes,
        lines=_LINES,
    )
    folder.write(PAGE, page)


def _roundness(contour: np.ndarray) -> float:
    length = np.linalg.norm(contour - np.roll(contour, 1, axis=0), axis=1).sum()
    return float(area(contour) / max(length**2, 1e-9))
