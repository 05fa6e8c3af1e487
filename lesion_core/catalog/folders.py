"""Labels and splits that folders give, for sources that no table labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from lesion_core.catalog.listing import File
from lesion_core.catalog.vocabulary import split_name
from lesion_core.recipes.diagnoses import class_name, diagnosis, is_benign, is_malignant

# Batches, dates and drop boxes. "class 2" and "07" are classes.
_NO_CLASS = re.compile(
    r"^(?!(class[ _-]?)?\d{1,2}$).*\d"
    r"|^(images?|img|data|jpe?g|png|un(labell?ed|known|sorted)|new|inbox|incoming)$",
    re.IGNORECASE,
)


def folder_split(file: File) -> str:
    return next(filter(None, map(split_name, file.name.split("/")[:-1])), "")


def folder_labels(files: Sequence[File], table_classes: Collection[str] = ()) -> list[str]:
    """A folder to a class. Beside tables, or as a source's own name, only a known class counts:
    other names there are more likely a hospital's or a patient's."""
    known = {name.casefold() for name in (*table_classes, "benign", "malignant")}
    by_source = defaultdict(list)
    for at, file in enumerate(files):
        by_source[file.source].append(at)
    labels, flat = [""] * len(files), []

    def is_known(name: str) -> bool:
        return name.casefold() in known or diagnosis(name) is not None

    for ats in by_source.values():
        paths = [
            tuple(p for p in files[at].path.split("/")[:-1] if not split_name(p)) for at in ats
        ]
        distinct = set(paths)
        levels = Counter(n for path in distinct for n, part in enumerate(path) if is_known(part))
        level = max(levels, key=lambda n: (levels[n], n)) if levels else _first_varying(distinct)
        if level is None:
            flat += ats
            continue
        found = {}
        for path in distinct:
            name = path[level] if len(path) > level else ""
            name = name if is_known(name) else next(filter(is_known, reversed(path)), name)
            usable = is_known(name) or not (table_classes or _NO_CLASS.search(name))
            found[path] = class_name(name) if usable else ""
        for at, path in zip(ats, paths, strict=True):
            labels[at] = found[path]
    known |= {label.casefold() for label in labels if label}
    for at in flat:
        own = files[at].url.split("/")[-2 - files[at].path.count("/")]
        labels[at] = class_name(own) if own and is_known(own) else ""
    return labels if table_classes or len(set(labels) - {""}) > 1 else [""] * len(files)


def unknown_classes(labels: Iterable[str], known: Iterable[str]) -> set[str]:
    """The labels that are neither a diagnosis nor `known`, so may be a patient's name."""
    folded = {name.casefold() for name in known}
    others = (name for name in set(labels) if name and name.casefold() not in folded)
    return {name for name in others if not is_benign(name) and not is_malignant(name)}


def _first_varying(paths: set[tuple[str, ...]]) -> int | None:
    for level in range(max(map(len, paths))):
        names = {path[level] for path in paths if len(path) > level}
        if len(names) > 1:
            return level if sum(not _NO_CLASS.search(name) for name in names) > 1 else None
    return None
