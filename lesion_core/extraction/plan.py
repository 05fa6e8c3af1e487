"""Deciding what to compute: pure functions of the catalog, the recipe and the store."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from lesion_core.catalog.listing import File
from lesion_core.store.results import Row

Need = tuple[str, int]  # a result set's key, and the variant of the image


class Item(NamedTuple):
    file: File
    needs: tuple[Need, ...]


def plan(
    files: Iterable[File],
    wanted: Mapping[str, Iterable[Row]],
    stored: Mapping[str, Container[Row]],
) -> list[Item]:
    """One item for each content that lacks any of the rows wanted under each key."""
    needs: dict[str, dict[Need, None]] = {}
    for key, rows in wanted.items():
        present = stored[key]
        for row in rows:
            if row not in present:
                needs.setdefault(row[0], {})[key, row[1]] = None
    return [Item(file, tuple(own)) for file in files if (own := needs.pop(file.content, None))]


def shards(items: Sequence[Item], workers: int, largest: int = 64) -> list[list[Item]]:
    """Full shards first, then ever smaller ones, so that all workers finish together."""
    views = [max(Counter(key for key, _ in item.needs).values()) for item in items]
    left, out, filled, target = sum(views), list[list[Item]](), 0, 0
    for item, count in zip(items, views, strict=True):
        if filled >= target:
            out.append([])
            filled, target = 0, min(largest, max(4, left // (2 * workers)))
        out[-1].append(item)
        filled += count
        left -= count
    return out
