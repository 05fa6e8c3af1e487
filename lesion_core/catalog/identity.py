"""Groups of images that may show the same lesion or patient, and so must share a split."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lesion_core.catalog.fingerprint import as_array, near_pairs
from lesion_core.catalog.vocabulary import match_key
from lesion_core.store.keys import checksum

_ISIC_ID = re.compile(r"isic_\d{7}(?!\d)")


def token(link: str) -> str:
    """A stand-in for an id, where ids may not be kept."""
    return checksum(link.encode())


def lesion_ties(links: Iterable[str]) -> list[str]:
    return [token(link) for link in links if link.startswith("lesion:")]


def with_groups(images: pd.DataFrame, fingerprints: Mapping[str, bytes]) -> pd.DataFrame:
    """Add `group`, and `ties`: the hashes by which later images are known to belong with each."""
    ties = [
        (content, token(f"base:{_base_id(image)}"), *map(token, links))
        for image, content, links in zip(
            images["image"], images["content"], images["links"], strict=True
        )
    ]
    rows = np.repeat(np.arange(len(images)), [len(own) for own in ties])
    nodes, _ = pd.factorize(np.array([tie for own in ties for tie in own], object))
    edges = [np.column_stack([rows, nodes + len(images)])]
    printed = np.flatnonzero([content in fingerprints for content in images["content"]])
    prints = as_array([fingerprints[content] for content in images["content"].iloc[printed]])
    edges.append(printed[near_pairs(prints)])
    first, second = np.concatenate(edges).T
    size = len(images) + len(nodes)
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(size, size))
    components = connected_components(graph, directed=False)[1][: len(images)]
    names: dict[int, str] = {}
    for content, component in sorted(zip(images["content"], components.tolist(), strict=True)):
        names.setdefault(component, content[:16])
    return images.assign(group=[names[component] for component in components.tolist()], ties=ties)


def _base_id(image: str) -> str:
    key = match_key(image)
    isic = _ISIC_ID.search(key.rsplit("/", 1)[-1])
    return isic[0] if isic else key
