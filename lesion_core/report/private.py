"""The page for the data's owner: the pictures and file names that the report leaves out."""

from typing import Any

import numpy as np
import pandas as pd

from lesion_core.catalog.picture_joins import KINDS, Join
from lesion_core.errors import UnreadableFile, UnreadableImage
from lesion_core.extraction.compute import ImageCache
from lesion_core.extraction.tables import read_outlines
from lesion_core.imaging.contour import area
from lesion_core.imaging.views import view
from lesion_core.report.pages import render, thumbnail
from lesion_core.store.folder import Folder
from lesion_core.use.grouping import Pictures

PAGE = "private.html"
PICTURES, _LINES = 12, 500
_JOINS, _JOINED_SIZE = 24, 150


def write_private_page(
    folder: Folder,
    model: str,
    pictures: Pictures,
    rows: pd.DataFrame,
    mistakes: list[tuple[str, str]],
) -> None:
    """`rows` are the catalog's usable ones. `mistakes` has a content and a remark for each."""
    snapshot = pictures.snapshot
    images = rows.drop_duplicates("content").set_index("content", drop=False)
    files, settings = {file.content: file for file in snapshot.files}, snapshot.recipe.imaging
    spec = snapshot.specs.outline()
    outlines = read_outlines(snapshot.workspace, spec.key) if spec else {}

    def card(content: str, remark: str = "") -> dict[str, Any]:
        cache, views = ImageCache(files[content]), {}
        try:
            raw, enhanced = cache.picture(settings.size).pixels, cache.enhanced(settings)
            views = {"original": thumbnail(raw), "enhanced": thumbnail(enhanced)}
            if content in outlines:
                contour = outlines[content].contour
                views["contour"] = thumbnail(raw, contour)
                views["lesion region"] = thumbnail(view(enhanced, "masked", (200, 200), contour))
        except (UnreadableImage, UnreadableFile):
            remark += " (The file cannot be read now.)"
        row = images.loc[content]
        return {
            "image": row["image"],
            "label": row["label"],
            "remark": remark,
            "pictures": views,
        }

    outlined = [content for content in images.index if content in outlines]
    doubtful = [content for content in outlined if outlines[content].doubt]
    ragged = sorted(
        set(outlined) - set(doubtful), key=lambda c: (_roundness(outlines[c].contour), c)
    )
    worst = (doubtful[: PICTURES // 2] + ragged)[:PICTURES]
    spread = images.iloc[np.argsort(images.groupby("label").cumcount(), kind="stable")[:PICTURES]]
    names = dict(
        zip(images.index, images[["image", "url", "label"]].to_dict("records"), strict=True)
    )
    again = rows[rows["content"].duplicated()].to_dict("records")
    joins = _joins_to_check(pictures, images)

    def picture(content: str) -> str:
        try:
            return thumbnail(ImageCache(files[content]).picture(_JOINED_SIZE).pixels)
        except (UnreadableImage, UnreadableFile):
            return ""

    page = render(
        PAGE,
        model=model,
        gallery=[card(content) for content in spread.index],
        doubtful=len(doubtful),
        masks=[card(content, outlines[content].doubt or "a ragged outline") for content in worst],
        mistakes=[card(content, remark) for content, remark in mistakes],
        joins=[
            {
                "kind": kind,
                "count": len(joins[kind]),
                "pairs": [
                    [names[content] | {"picture": picture(content)} for content in join[:2]]
                    for join in joins[kind][:_JOINS]
                ],
            }
            for kind in KINDS[::-1]
        ],
        duplicates=[(names[row["content"]], row, "the same bytes") for row in again]
        + [(names[j.first], names[j.second], j.kind) for kind in KINDS for j in joins[kind]],
        failed=snapshot.failed,
        skipped=snapshot.collection.listing.skipped,
        notes=snapshot.catalog().notes,
        lines=_LINES,
    )
    folder.write(PAGE, page)


def _joins_to_check(pictures: Pictures, images: pd.DataFrame) -> dict[str, list[Join]]:
    """By kind, the joins between present images that their ids do not make anyway. Those across
    labels come first, then the least sure."""
    label = dict(zip(images.index, images["label"], strict=True))
    links = dict(zip(images.index, map(set, images["links"]), strict=True))

    def differ(join: Join) -> bool:
        return len({label[join.first], label[join.second]} - {""}) == 2

    joins = [join for join in pictures.joins if join.first in label and join.second in label]
    joins = [join for join in joins if differ(join) or not links[join.first] & links[join.second]]
    joins.sort(key=lambda join: (not differ(join), join.score))
    return {kind: [join for join in joins if join.kind == kind] for kind in KINDS}


def _roundness(contour: np.ndarray) -> float:
    length = np.linalg.norm(contour - np.roll(contour, 1, axis=0), axis=1).sum()
    return float(area(contour) / max(length**2, 1e-9))
