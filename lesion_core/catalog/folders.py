"""Infer labels and splits from folder names, for sources that no table labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from lesion_core.catalog.listing import File
from lesion_core.catalog.vocabulary import split_name
from lesion_core.recipes.diagnoses import class_name, diagnosis, is_benign, is_malignant

# Names of batches, dates and inboxes are not classes, though "class 2" and "07" are.
_NO_CLASS = re.compile(
    r"^(?!(class[ _-]?)?\d{1,2}$).*\d"
    r"|^(images?|img|data|jpe?g|png|un(labell?ed|known|sorted)|new|inbox|incoming)$",
    re.IGNORECASE,
)


def folder_split(file: File) -> str:
    return next(filter(None, map(split_name, file.name.split("/")[:-1])), "")


def folder_labels(files: Sequence[File], table_classes: Collection[str] = ()) -> list[str]:
    """Label each file with the name of its class folder, or "" if it has none.

    If tables give classes, or the folder is the source itself, only a known class counts: any
    other name is more likely a hospital's or a patient's.
    """
    known = {name.casefold() for name in (*table_classes, "benign", "malignant")}
    by_source = defaultdict(list)
    for index, file in enumerate(files):
        by_source[file.source].append(index)
    labels, flat = [""] * len(files), []

    def is_known(name: str) -> bool:
        return name.casefold() in known or diagnosis(name) is not None

    for indices in by_source.values():
        folders = (files[index].path.split("/")[:-1] for index in indices)
        paths = [tuple(name for name in names if not split_name(name)) for names in folders]
        distinct = set(paths)
        levels = Counter(n for path in distinct for n, part in enumerate(path) if is_known(part))
        level = max(levels, key=lambda n: (levels[n], n)) if levels else _first_varying(distinct)
        if level is None:
            flat += indices
            continue
        found = {}
        for path in distinct:
            name = path[level] if len(path) > level else ""
            name = name if is_known(name) else next(filter(is_known, reversed(path)), name)
            usable = is_known(name) or not (table_classes or _NO_CLASS.search(name))
            found[path] = class_name(name) if usable else ""
        for index, path in zip(indices, paths, strict=True):
            labels[index] = found[path]
    known |= {label.casefold() for label in labels if label}
    for index in flat:
        folder = files[index].url.split("/")[-2 - files[index].path.count("/")]
        labels[index] = class_name(folder) if folder and is_known(folder) else ""
    return labels if table_classes or len(set(labels) - {""}) > 1 else [""] * len(files)


def unknown_classes(labels: Iterable[str], known: Iterable[str]) -> set[str]:
    """The labels that are neither a diagnosis nor `known`, and so may be patients' names."""
    folded = {name.casefold() for name in known}
    others = (name for name in set(labels) if name and name.casefold() not in folded)
    return {name for name in others if not is_benign(name) and not is_malignant(name)}


def _first_varying(paths: set[tuple[str, ...]]) -> int | None:
    for level in range(max(map(len, paths))):
        names = {path[level] for path in paths if len(path) > level}
        if len(names) > 1:
            return level if sum(not _NO_CLASS.search(name) for name in names) > 1 else None
    return None
