"""Joining tables to image files."""

import logging
import math
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lesion_core.catalog import frames, values
from lesion_core.catalog.cells import Sheet, heading
from lesion_core.catalog.collection import table_bytes
from lesion_core.catalog.folders import folder_labels, folder_split, unknown_classes
from lesion_core.catalog.identity import links_of, numbered_by_patient
from lesion_core.catalog.listing import File, existing, ids_of
from lesion_core.catalog.matching import Matcher
from lesion_core.catalog.tables import Table, one_spelling, read_table
from lesion_core.catalog.vocabulary import split_name
from lesion_core.errors import LesionError
from lesion_core.store.folder import Folder

log = logging.getLogger(__name__)
DETAILS = ("label", "split", "sex", "site", "source")
_DROP_FRAMES = " `lesion forget DataFrame` drops the DataFrames that a workspace remembers."
_MUST_AGREE = ("label", "split")


@dataclass
class Catalog:
    """The image files, joined to their labels and metadata.

    `images` has a row for each file, and the columns image, content, url, age, `DETAILS`,
    `split_by_folder` and `links` (the lesion and patient ids that group it with other images).
    """

    images: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    unlinked: str = ""  # the missing table of lesion ids, without which training would leak
    # For each table, its cells and the indices of the images that each row is about.
    sheets: list[tuple[Sheet, list[list[int]]]] = field(default_factory=list)

    @property
    def headings(self) -> list[str]:
        return list(
            dict.fromkeys(title for sheet, _ in self.sheets for title in sheet.header if title)
        )

    def column(self, name: str) -> pd.Series:
        """Any column of the tables, as text for each image. A later table's cell wins."""
        if (kind := heading(name)) in ("source", "sex", "site"):
            return self.images[kind].rename(name)
        cells, found = [""] * len(self.images), False
        for sheet, matches in self.sheets:
            if (place := sheet.find([kind])) is not None:
                found = True
                for text, indices in zip(sheet.read(place, values.category), matches, strict=True):
                    for index in indices if text else ():
                        cells[index] = text
        if not found:
            allowed = ", ".join(dict.fromkeys([*self.headings[:50], "source", "sex", "site"]))
            raise LesionError(f"No table has a column {name!r}. Allowed: {allowed}")
        return pd.Series(one_spelling(cells), self.images.index, name=name)


def parse_tables(tables: dict[str, bytes]) -> dict[str, Table]:
    """Parse tables by URL, adding any companion table of lesion ids from the same folder."""
    parsed = {url: read_table(data, posixpath.basename(url)) for url, data in tables.items()}
    for url, table in list(parsed.items()):
        if table.companion and "/" in url:
            folder = Folder(posixpath.dirname(url))
            for name in folder.names():
                beside = folder.url_of(name)
                if name.lower() == table.companion.lower() and beside not in parsed:
                    parsed[beside] = read_table(table_bytes(beside), name)
    return parsed


def join_files(
    files: Sequence[File], labels: "frames.Tables", metadata: "frames.Tables" = ()
) -> Catalog:
    """Read tables and join them to files, without a workspace."""
    first, second, given = frames.files_and_frames(labels, metadata)
    data = {url: table_bytes(url) for url in existing(first + second)} | frames.named(given)
    catalog = join(files, parse_tables(data))
    for note in catalog.notes[:10]:
        log.warning("%s", note)
    return catalog


def join(
    files: Sequence[File], tables: dict[str, Table], accepted: Collection[str] | None = None
) -> Catalog:
    """Give each file its label and metadata, from tables or else from folder names.

    With `accepted`, a folder is a class only if it names a diagnosis or one of these labels.
    """
    ids = ids_of(files)
    columns: dict[str, list[Any]] = {name: [""] * len(files) for name in DETAILS}
    ages = [math.nan] * len(files)
    links: list[set[str]] = [set() for _ in files]
    origins: dict[tuple[str, int], str] = {}
    matcher, notes, sheets = Matcher(files), [], []
    needs_ids: dict[int, str] = {}
    has_ids: set[int] = set()
    beside_table: set[int] = set()  # labelled by a table in their own split's folder
    labelled_sources: set[str] = set()
    for url, table in tables.items():
        folder, name = posixpath.split(url)
        side = split_name(posixpath.basename(folder))
        if (by_patient := numbered_by_patient(table.rows)) is None:
            notes.append(
                f"{name} has the same lesion ids under each of a few patient ids, so they are all "
                "one group. If those number visits, rename that column. If they are patients, give "
                "each lesion an id of its own."
            )
        matches = matcher.match(table.rows["image"].tolist(), table.rows["key"].tolist())
        sure = [
            found if len(found) < 2 or matcher.is_one_picture(found) else [] for found in matches
        ]
        sheets.append((table.sheet, sure))
        rows = _records(table.rows[[bool(indices) for indices in matches]]) if matches else []
        for row, indices in zip(rows, filter(None, matches), strict=True):
            for index in indices:
                links[index] |= links_of(row["lesion"], row["patient"], bool(by_patient))
            if "label" in table.has:
                labelled_sources.update(files[index].source for index in indices)
                if side:
                    beside_table.update(n for n in indices if files[n].url.startswith(f"{folder}/"))
            if table.has & {"lesion", "patient"}:
                has_ids.update(indices)
            if len(indices) > 1 and not matcher.is_one_picture(indices):
                notes.append(
                    f"{name} row {row['row']}: {row['image']} could be {ids[indices[0]]} or "
                    f"{ids[indices[-1]]}, so it labels neither. Write the path in the table."
                )
                continue
            for index in indices:
                if table.companion and not table.held_out:
                    needs_ids[index] = f"{table.companion} beside {name}"
                if not math.isnan(row["age"]):
                    ages[index] = row["age"]
                for column in DETAILS:
                    value, earlier = row[column], columns[column][index]
                    if value and not earlier:
                        columns[column][index] = value
                        origins[column, index] = f"{name} row {row['row']}"
                    elif column in _MUST_AGREE and value.casefold() not in ("", earlier.casefold()):
                        raise LesionError(
                            f"{name} row {row['row']}: {row['image']} is {value} here and "
                            f"{earlier} in {origins[column, index]}. Remove one of them."
                            + _DROP_FRAMES
                            * (frames.NAME in name + origins[column, index])
                        )
        if not rows and len(table.rows) and files:
            notes.append(
                f"No row of {name} matches an image: it has ids such as "
                f"{table.rows['image'].iloc[0]!r}, and the images have ids such as {ids[0]!r}."
            )
    without_table = [
        index for index, file in enumerate(files) if file.source not in labelled_sources
    ]
    classes = {label for table in tables.values() for label in table.rows["label"].unique()} - {""}
    labels = folder_labels([files[index] for index in without_table], classes)
    if accepted is not None and (unknown := unknown_classes(labels, {*classes, *accepted})):
        labels = ["" if label in unknown else label for label in labels]
        labels = labels if classes or len(set(labels) - {""}) > 1 else [""] * len(labels)
        notes.append(
            f"{len(unknown):,} folders, such as {min(unknown)!r}, are not named after a diagnosis, "
            "so a schedule does not make classes of them. If they are classes, `lesion run` once."
        )
    for index, label in zip(without_table, labels, strict=True):
        columns["label"][index] = label
        columns["split"][index] = columns["split"][index] or (label and folder_split(files[index]))
    by_folder = [False] * len(files)
    sides = {folder_split(files[index]) for index in beside_table}
    if (
        not any(columns["split"]) and len(sides - {""}) > 1
    ):  # as Roboflow and Hugging Face lay a data set out
        by_folder = [index in beside_table for index in range(len(files))]
        columns["split"] = [
            folder_split(f) * used for f, used in zip(files, by_folder, strict=True)
        ]
    if not any(columns["split"]) and {"train", "test"} <= set(map(folder_split, files)):
        notes.append("The train and test folders are not used as a split: give a `split` column.")
    spellings = {label.casefold(): label for label in sorted(set(columns["label"]), reverse=True)}
    columns["label"] = [spellings[label.casefold()] for label in columns["label"]]
    images = pd.DataFrame(
        {"image": ids, "content": [f.content for f in files], "url": [f.url for f in files]}
        | columns
        | {"age": ages, "split_by_folder": by_folder}
        | {"links": [tuple(sorted(keys)) for keys in links]}
    )
    images["source"] = _sources(images, files)
    unlinked = next((where for index, where in needs_ids.items() if index not in has_ids), "")
    return Catalog(images, notes, unlinked, sheets)


def _records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    names = list(rows.columns)  # going by column is several times faster than `to_dict`
    values = zip(*(rows[name].tolist() for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in values]


def _sources(images: pd.DataFrame, files: Sequence[File]) -> list[str]:
    """Name each image's source, for metrics by source. Folder names may be private: number them."""
    numbers: dict[str, int] = {}
    names = []
    for given, keys, file in zip(images["source"], images["links"], files, strict=True):
        isic = re.search(r"lesion:(ham|bcn|msk)\d?_", " ".join(keys))
        number = numbers.setdefault(file.folder, len(numbers) + 1)
        names.append(given or (isic[1].upper() if isic else f"folder {number}"))
    return names
