"""Read tables of labels and metadata, in their many layouts, into one set of columns."""

import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lesion_core.catalog import values
from lesion_core.catalog.cells import Sheet, heading, read_sheet, tidy
from lesion_core.recipes.diagnoses import ISIC_CLASSES, diagnosis, slug

COLUMNS = (
    *("row", "image", "key", "label", "lesion", "patient"),
    *("split", "sex", "site", "source", "age"),
)

# Where a table has several headings of one kind, the earliest here is read.
_HEADINGS = {
    kind: [slug(word) for word in words.split()]
    for kind, words in {
        "image": "image image_id isic_id image_name img_id img img_name filename file "
        "image_filename image_file image_path img_path file_path path images photo picture id name",
        "label": "label labels class class_name class_label diagnosis_3 dx diagnosis diagnosis_2 "
        "diagnostic ground_truth category benign_malignant target",
        "lesion": "lesion_id lesion lesion_no lesion_number lesion_code id_lesion",
        "patient": "patient_id patient patient_no patient_number patient_code id_patient pat_id "
        "pid subject_id subject participant_id participant mrn case_id",
        "split": "split data_split subset partition set",
        "sex": "sex gender patient_sex",
        "site": "anatom_site_general anatom_site_general_challenge anatom_site_1 anatom_site "
        "anatomic_site anatomical_site body_site localization localisation location region site",
        "source": "source dataset hospital clinic centre center institution attribution",
        "age": "age age_approx age_approximate age_years patient_age",
    }.items()
}
_KNOWN = frozenset(word for words in _HEADINGS.values() for word in words)
_PARSERS: dict[str, Callable[[str], Any]] = {
    "lesion": values.name,
    "patient": values.name,
    "split": values.split,
    "sex": values.sex,
    "site": values.site,
    "source": values.name,
    "age": values.age,
}
# Columns that only the Archive's exports and the table of ISIC 2020 have.
_OFFICIAL = ("copyrightlicense", "diagnosisconfirmtype", "anatomsitegeneralchallenge")
# The 0/1 columns of ISIC 2019's test table that are not classes.
_WEIGHTS = ("scoreweight", "validationweight")
# The ISIC numbers of HAM10000, and of the validation and test images from its clinics.
_HAM_TRAINING, _HAM_HELD_OUT = range(24_306, 34_321), range(34_321, 36_065)
# For each ISIC layout: its classes, its file names' prefix, and its table of lesion ids.
_COMPANIONS = (
    (set(ISIC_CLASSES), "ISIC_2019_{}_", "Metadata"),
    ({*ISIC_CLASSES, "AKIEC"} - {"AK", "SCC"}, "ISIC2018_Task3_{}_", "LesionGroupings"),
)


class Table(NamedTuple):
    """A parsed table. `rows` has all of `COLUMNS`, and `has` names those that the file gave.

    `companion` is the file name of a second table that holds the lesion ids of this one.
    `held_out` marks ISIC's validation and test tables, whose lesion ids were never published.
    """

    rows: pd.DataFrame
    has: frozenset[str]
    companion: str | None
    held_out: bool
    sheet: Sheet


def read_table(data: bytes, name: str) -> Table:
    """Read a table of labels, metadata or both. `name` is what messages call the file."""
    sheet = read_sheet(data, name, _HEADINGS["image"], _KNOWN)
    where = {kind: i for kind, words in _HEADINGS.items() if (i := sheet.find(words)) is not None}
    found: dict[str, list[Any]] = {
        "row": sheet.lines,
        "image": sheet.read(where["image"], str),
        "key": sheet.read(where["image"], values.image_key),
        **{
            kind: sheet.read(where[kind], parse)
            for kind, parse in _PARSERS.items()
            if kind in where
        },
    }
    if "label" in where:
        found["label"] = _named_labels(sheet, where["label"])
    elif classes := _one_hot_columns(sheet, where):
        found["label"] = _one_hot_labels(sheet, classes)
    if "site" in where and (special := sheet.find(["anatomsitespecial"])) is not None:
        pairs = zip(sheet.read(special, values.site), found["site"], strict=True)
        found["site"] = [general if fine in ("", "other") else fine for fine, general in pairs]
    for kind in found.keys() & {"label", "lesion", "patient", "source"}:
        found[kind] = one_spelling(found[kind])

    rows = pd.DataFrame({key: found.get(key, math.nan if key == "age" else "") for key in COLUMNS})
    grouped = any(found.get("lesion", ()))
    companion = None if grouped else _companion(sheet, found["key"])
    return Table(rows, frozenset(found), companion, _is_held_out(sheet, rows, companion), sheet)


def is_id_heading(title: str) -> bool:
    return any(heading(title) in _HEADINGS[kind] for kind in ("image", "lesion", "patient"))


def one_spelling(names: list[str]) -> list[str]:
    """Give names that differ only in case their commonest spelling, whatever the row order."""
    counts = Counter(names)
    chosen = {name.casefold(): name for name in sorted(sorted(counts), key=counts.__getitem__)}
    return names if len(chosen) == len(counts) else [chosen[name.casefold()] for name in names]


def _named_labels(sheet: Sheet, column: int) -> list[str]:
    title = heading(sheet.header[column])
    levels = title in ("diagnosis3", "diagnosis2")
    if not levels and not (title == "diagnosis" and sheet.find(_OFFICIAL) is not None):
        return sheet.read(column, values.label)
    # ISIC's rare diagnoses are not among the user's classes, so they leave an image unlabelled.
    labels = sheet.read(column, _isic_label)
    if levels and (family := sheet.find(["diagnosis2"])) is not None:
        pairs = zip(labels, sheet.read(family, _isic_label), strict=True)
        return [broad if broad == "VASC" else fine for fine, broad in pairs]
    return labels


def _isic_label(text: str) -> str:
    return diagnosis(text) or ("SCC" if slug(text).startswith("squamouscellcarcinoma") else "")


def _one_hot_columns(sheet: Sheet, taken: dict[str, int]) -> list[int]:
    spare = [
        column
        for column, title in enumerate(sheet.header)
        if title and column not in taken.values() and heading(title) not in _WEIGHTS
    ]
    known = [column for column in spare if diagnosis(sheet.header[column])]
    columns = [column for column in spare if column in known or _mostly_flags(sheet, column)]
    if len(columns) < 2:
        return []
    if len(known) < 2 and taken.keys() & {"age", "sex", "site"}:
        # In clinical tables, 0/1 columns that are not one-hot are findings such as "itch".
        marks = np.sum([sheet.read(column, _is_marked) for column in columns], axis=0)
        return columns if np.mean(marks == 1) >= 0.8 else []
    return columns


def _is_marked(text: str) -> bool:
    return values.is_flag(text) and bool(values.flag(text))


def _mostly_flags(sheet: Sheet, column: int) -> bool:
    """Whether most cells are 0 or 1. Requiring all would let one typo hide a whole class."""
    votes = Counter[bool]()
    for cell, count in Counter(sheet.columns[column]).items():
        if not values.is_missing(text := tidy(cell)):
            votes[values.is_flag(text)] += count
    # A row counter starts 0, 1, 2, which in a short table is a majority too.
    counter = [tidy(cell) for cell in sheet.columns[column][:3]] == ["0", "1", "2"]
    return votes[True] > votes[False] and not counter


def _one_hot_labels(sheet: Sheet, columns: list[int]) -> list[str]:
    titles = [sheet.header[column] for column in columns]
    flags = np.array([sheet.read(column, values.flag) for column in columns], dtype=float)
    marked = flags == 1
    for row in np.flatnonzero(marked.sum(axis=0) > 1)[:1]:
        both = " and ".join(np.compress(marked[:, row], titles))
        raise sheet.error(
            row,
            f"{both} are each marked, but an image has one class. "
            "Keep one mark, or remove any 0/1 column that is not a class.",
        )
    names = np.array([values.label(" ".join(title.split())) for title in titles], dtype=object)
    labels = np.where(marked.any(axis=0), names[marked.argmax(axis=0)], "")
    if {slug(title) for title in titles} == {"melanoma", "seborrheickeratosis"}:
        labels[(flags == 0).all(axis=0)] = "NV"  # ISIC 2017 has no column for its third class.
    return labels.tolist()


def _companion(sheet: Sheet, keys: list[str]) -> str | None:
    classes = {diagnosis(title) for title in sheet.header}
    for layout, prefix, kind in _COMPANIONS:
        if layout <= classes and any(re.search(r"(^|/)isic_\d{7}$", key) for key in keys):
            pattern = prefix.format("(Training|Validation|Test)") + "GroundTruth"
            part = re.search(pattern, PureWindowsPath(sheet.name).name, re.IGNORECASE)
            return f"{prefix.format(part[1].title() if part else 'Training')}{kind}.csv"
    return None


def _is_held_out(sheet: Sheet, rows: pd.DataFrame, companion: str | None) -> bool:
    """The content decides, since files are renamed. A name counts only where nothing else tells."""
    if companion is None:
        return False
    numbers = rows["key"].str.extract(r"isic_(\d{7})$")[0].dropna().astype(int)
    if numbers.isin(_HAM_TRAINING).any():
        return False
    marked = sheet.find(_WEIGHTS) is not None or (rows["label"] == "UNK").any()
    return bool(marked or numbers.isin(_HAM_HELD_OUT).all() or "_Training_" not in companion)
