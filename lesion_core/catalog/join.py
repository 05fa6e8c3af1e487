"""Joining tables to image files."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lesion_core.catalog.collection import table_bytes
from lesion_core.catalog.listing import File, existing, ids_of
from lesion_core.catalog.tables import Table, read_table
from lesion_core.catalog.vocabulary import class_name, diagnosis, match_key, split_name
from lesion_core.errors import LesionError
from lesion_core.store.folder import Folder, Location

log = logging.getLogger(__name__)
DETAILS = ("label", "split", "sex", "site", "source")
_MUST_AGREE = ("label", "split")
_BATCH_FOLDER = re.compile(r"^(?!(class[ _-]?)?\d{1,2}$).*\d|^(images?|img|data|jpe?g|png)$", re.I)


@dataclass
class Catalog:
    """`images` has a row for each file: image, content, url, age, the DETAILS, and `links`, the
    lesion and patient ids that tie it to others."""

    images: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    unlinked: str = ""  # why training would leak, if it would


def parse_tables(tables: dict[str, bytes]) -> dict[str, Table]:
    """The tables, and those that hold their lesion ids where they lie beside them."""
    parsed = {url: read_table(data, posixpath.basename(url)) for url, data in tables.items()}
    for url, table in list(parsed.items()):
        if table.companion:
            folder = Folder(posixpath.dirname(url))
            for name in folder.names():
                beside = folder.url_of(name)
                if name.lower() == table.companion.lower() and beside not in parsed:
                    parsed[beside] = read_table(table_bytes(beside), name)
    return parsed


def join_files(files: Sequence[File], tables: Sequence[Location]) -> Catalog:
    """For images and tables that no workspace remembers."""
    catalog = join(files, parse_tables({url: table_bytes(url) for url in existing(tables)}))
    for note in catalog.notes[:10]:
        log.warning("%s", note)
    return catalog


def join(files: Sequence[File], tables: dict[str, Table]) -> Catalog:
    ids = ids_of(files)
    columns: dict[str, list[Any]] = {name: [""] * len(files) for name in DETAILS}
    ages: list[float] = [float("nan")] * len(files)
    links: list[set[str]] = [set() for _ in files]
    origins: dict[tuple[str, int], str] = {}
    finder, notes = _Finder(files), []
    needs_ids: dict[int, str] = {}
    has_ids: set[int] = set()
    for url, table in tables.items():
        name, matched = posixpath.basename(url), False
        for row in _records(table.rows):
            ats = finder.find(row["image"], row["key"])
            matched |= bool(ats)
            ties = {f"{kind}:{row[kind].casefold()}" for kind in ("lesion", "patient") if row[kind]}
            for at in ats:
                links[at] |= ties
            if table.has & {"lesion", "patient"}:
                has_ids.update(ats)
            if len(ats) > 1 and not finder.one_picture(ats):
                notes.append(
                    f"{name} row {row['row']}: {row['image']} could be {ids[ats[0]]} or "
                    f"{ids[ats[-1]]}, so it labels neither. Write the path in the table."
                )
                continue
            for at in ats:
                if table.companion:
                    needs_ids[at] = f"{table.companion} beside {name}"
                if row["age"] == row["age"]:
                    ages[at] = row["age"]
                for column in DETAILS:
                    value, earlier = row[column], columns[column][at]
                    if value and not earlier:
                        columns[column][at] = value
                        origins[column, at] = f"{name} row {row['row']}"
                    elif column in _MUST_AGREE and value.casefold() not in ("", earlier.casefold()):
                        raise LesionError(
                            f"{name} row {row['row']}: {row['image']} is {value} here and "
                            f"{earlier} in {origins[column, at]}. Remove one of them."
                        )
        if not matched and len(table.rows) and files:
            notes.append(
                f"No row of {name} matches an image: it has ids such as "
                f"{table.rows['image'].iloc[0]!r}, and the images have ids such as {ids[0]!r}."
            )
    if not any("label" in table.has for table in tables.values()):
        columns["label"] = _folder_labels(files)
        if any(columns["label"]):
            pairs = zip(columns["split"], files, strict=True)
            columns["split"] = [given or _folder_split(file) for given, file in pairs]
    spellings = {label.casefold(): label for label in sorted(set(columns["label"]), reverse=True)}
    columns["label"] = [spellings[label.casefold()] for label in columns["label"]]
    images = pd.DataFrame(
        {"image": ids, "content": [f.content for f in files], "url": [f.url for f in files]}
        | columns
        | {"age": ages, "links": [tuple(sorted(ties)) for ties in links]}
    )
    images["source"] = _sources(images, files)
    unlinked = next((where for at, where in needs_ids.items() if at not in has_ids), "")
    return Catalog(images, notes, unlinked)


def _records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    names = list(rows.columns)
    values = zip(*(rows[name].tolist() for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in values]


class _Finder:
    """The files that a table's id can mean."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.by_ending: dict[str, list[int]] = defaultdict(list)
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for at, file in enumerate(files):
            for ending in _endings(match_key(file.url)):
                self.by_ending[ending].append(at)
            self.by_name[match_key(file.name)].append(at)

    def find(self, written: str, key: str) -> list[int]:
        ats = self.by_ending.get(key.lstrip("/"))
        if not ats:  # a path from another machine, which ends in the path below the source
            ats = next((self.by_name[end] for end in _endings(key) if end in self.by_name), [])
        if len(ats) > 1:  # a written extension or `_downsampled` may tell them apart
            last = written.replace("\\", "/").rsplit("/", 1)[-1].strip().casefold()
            names = {at: posixpath.basename(self.files[at].name).casefold() for at in ats}
            if not self.one_picture(ats):
                ats = [at for at in ats if last in (names[at], names[at].rsplit(".", 1)[0])] or ats
        return ats

    def one_picture(self, ats: list[int]) -> bool:
        """The same bytes, or an image and its downsampled copy."""
        contents = defaultdict(set)
        for file in (self.files[at] for at in ats):
            contents["_downsampled" in file.name.lower()].add(file.content)
        return all(len(found) == 1 for found in contents.values())


def _endings(path: str) -> list[str]:
    """Longest first."""
    parts = path.strip("/").split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def _folder_split(file: File) -> str:
    return next(filter(None, map(split_name, file.name.split("/")[:-1])), "")


def _folder_labels(files: Sequence[File]) -> list[str]:
    """A folder to a class: one named after a diagnosis, or else the first level that varies."""
    folders = [file.url.split("/")[-2 - file.path.count("/") : -1] for file in files]
    folders = [[top, *(part for part in below if not split_name(part))] for top, *below in folders]
    codes = [next(filter(None, map(diagnosis, reversed(parts))), "") for parts in folders]
    if len(set(codes) - {""}) > 1:
        levels = {n for parts in folders for n, part in enumerate(parts) if diagnosis(part)}
        if len(levels) > 1:
            return codes
        level = levels.pop()
    else:
        deepest = max(map(len, folders), default=0)
        names = [{parts[n] for parts in folders if len(parts) > n} for n in range(deepest)]
        level = next((n for n in range(1, deepest) if len(names[n]) > 1), -1)
        if level < 0 or any(map(_BATCH_FOLDER.search, names[level])):
            return [""] * len(files)
    labels = [class_name(parts[level]) if len(parts) > level else "" for parts in folders]
    unnamed = re.compile(r"un(labell?ed|known|sorted)|new|inbox|incoming", re.I)
    return ["" if unnamed.fullmatch(label) else label for label in labels]


def _sources(images: pd.DataFrame, files: Sequence[File]) -> list[str]:
    """For figures per source. Folders get numbers, as their names may be private."""
    numbers: dict[str, int] = {}
    names = []
    for given, ties, file in zip(images["source"], images["links"], files, strict=True):
        isic = re.search(r"lesion:(ham|bcn|msk)\d?_", " ".join(ties))
        folder = file.source if file.path else posixpath.dirname(file.source)
        number = numbers.setdefault(folder, len(numbers) + 1)
        names.append(isic[1].upper() if isic else given or f"folder {number}")
    return names
