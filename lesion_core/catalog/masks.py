"""Matching experts' masks to images, by name."""

import posixpath
from collections.abc import Sequence

import pandas as pd

from lesion_core.catalog import sources
from lesion_core.catalog.vocabulary import match_key
from lesion_core.errors import LesionError

Mask = tuple[str, str]  # source and path
_FEWEST_MASKS, _MOST_MASKS = 10, 20_000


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
