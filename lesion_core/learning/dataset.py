"""The labelled rows that systems learn from, and the tree of classes that they follow."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from lesion_core.catalog.identity import assign_roles
from lesion_core.errors import LesionError
from lesion_core.learning.balance import resample
from lesion_core.learning.referral import ClassSummary, referred_classes
from lesion_core.recipes.diagnoses import ISIC_CLASSES
from lesion_core.recipes.schema import Recipe, Step
from lesion_core.store.keys import key_of
from lesion_core.store.results import Row

MAX_CLASSES = 1000
COLUMNS = ["content", "label", "group", "role", "age", "sex", "site", "source"]
_NAMES = ("group", "lesion", "patient")


@dataclass(frozen=True)
class Dataset:
    """`rows` has the COLUMNS and `variant`, and nothing that names a file or a person.

    The system is chosen and calibrated on `inner` folds of the training rows, or else on the
    `tuning` rows. The validation groups that are `reserved` shape nothing, and judge promotions.
    """

    rows: pd.DataFrame
    classes: list[str]
    steps: list[Step]
    paper: bool = False  # split by a paper's own protocol, which leaks
    inner: int = 0
    reserved: frozenset[str] = frozenset()
    fold: bool = False  # it is only scored, and no model is made of it

    def part(self, *roles: str) -> pd.DataFrame:
        return self.rows[self.rows["role"].isin(roles)]

    @property
    def tuning(self) -> pd.DataFrame:
        rows = self.part("validation")
        return rows[~rows["group"].isin(list(self.reserved))]

    @property
    def held(self) -> pd.DataFrame:
        """The rows that a system is scored on."""
        return pd.concat([self.tuning, self.part("test")])

    @cached_property
    def held_key(self) -> str:
        return rows_key(self.held, ["content"])

    def inner_folds(self, seed: int) -> list["Dataset"]:
        """The training rows, with each fold in turn as the test rows."""
        train = self.part("train")
        numbers = deal(train, "label", max(self.inner, 1), seed)
        roles = (np.where(numbers == fold, "test", "train") for fold in range(self.inner))
        return [
            Dataset(train.assign(role=role), self.classes, self.steps, fold=True) for role in roles
        ]

    def targets(self, rows: pd.DataFrame) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(rows["label"])

    @cached_property
    def key(self) -> str:
        return key_of(rows_key(self.rows, COLUMNS), self.classes, self.steps, self.paper)

    @cached_property
    def fitting_key(self) -> str:
        """A key without the rows that shape nothing, so that more of them cause no refit."""
        rows = pd.concat([self.part("train"), self.tuning])
        return key_of(rows_key(rows, COLUMNS[:4]), self.classes, self.steps, self.paper)


def rows_key(rows: pd.DataFrame, columns: list[str]) -> str:
    """A key for these rows that does not depend on what their groups or lesions are called."""
    values = [pd.factorize(rows[name])[0] if name in _NAMES else rows[name] for name in columns]
    return key_of([column.tolist() for column in values])


def deal(rows: pd.DataFrame, column: str, count: int, seed: int) -> pd.Series:
    """A fold for each row. Groups are dealt out whole, and evenly within each value of `column`."""
    groups = rows.drop_duplicates("group").sample(frac=1, random_state=seed)
    dealt = groups.sort_values(column, kind="stable")["group"]
    return rows["group"].map(dict(zip(dealt, np.arange(len(dealt)) % count, strict=True)))


def held_back(rows: pd.DataFrame, column: str, seed: int) -> pd.Series:
    """Mark an eighth of the groups, but none that holds the last rows of a value of `column`."""
    held = deal(rows, column, 8, seed) == 0
    last = held.groupby(rows[column].to_numpy()).transform("all")
    return held & ~rows["group"].isin(rows["group"][last])


def stored_rows(rows: pd.DataFrame) -> list[Row]:
    return list(zip(rows["content"].tolist(), rows["variant"].tolist(), strict=True))


def classes_of(labels: pd.Series, class_of: Mapping[str, str]) -> pd.Series:
    """Each table label as one of the recipe's classes; empty if it is none of them."""
    if class_of:
        return labels.str.casefold().map(class_of).fillna("").astype(str)
    return labels.where(labels != "UNK", "")


def ordered_classes(present: set[str], recipe: Recipe) -> list[str]:
    """The classes that a model gets: in the recipe's order, or else ISIC's."""
    usual = {name: rank for rank, name in enumerate(ISIC_CLASSES)}
    classes = list(recipe.classes) or sorted(present, key=lambda c: (usual.get(c, len(usual)), c))
    return [name for name in classes if recipe.steps or name in present]


def class_summary(labels: pd.Series, recipe: Recipe) -> ClassSummary:
    counts = classes_of(labels, recipe.class_of).value_counts().to_dict()
    unlabelled = counts.pop("", 0)
    classes = ordered_classes(set(counts), recipe)
    return ClassSummary(
        classes={name: counts.get(name, 0) for name in classes},
        unlabelled=unlabelled,
        referred_classes=referred_classes(classes, recipe.classes, recipe.refer),
    )


def split_images(images: pd.DataFrame, recipe: Recipe, earlier: Mapping[str, str]) -> pd.DataFrame:
    """The images that have a class, each with its `role`."""
    rows = images.assign(label=classes_of(images["label"], recipe.class_of))
    rows = rows[rows["label"] != ""].sort_values(["content", "label", "image"])
    return rows.assign(role=assign_roles(rows, recipe.split, earlier))


def distinct(split: pd.DataFrame) -> pd.DataFrame:
    """A row for each picture and label. A dataset's rows have the same index."""
    return split.drop_duplicates(["content", "label"]).reset_index(drop=True)


def make_dataset(split: pd.DataFrame, recipe: Recipe) -> Dataset:
    rows = distinct(split)[COLUMNS].assign(variant=0)
    classes = ordered_classes(set(rows["label"]), recipe)
    if len(classes) > MAX_CLASSES:
        raise LesionError(f"The labels have {len(classes)} classes; the limit is {MAX_CLASSES}.")
    trained = set(rows["label"][rows["role"] == "train"])
    if len(trained) < 2 or rows["role"].nunique() < 3:
        counts = rows.groupby("label")["group"].nunique().to_dict()
        raise LesionError(
            "Training needs two classes, and lesions to train, validate and test on: three or "
            f"more in a class. The labelled lesions are: {counts}."
        )
    if recipe.steps and (absent := [name for name in classes if name not in trained]):
        raise LesionError(f"The recipe's tree needs training images of: {', '.join(absent)}.")
    steps = recipe.steps or [Step(name="all classes", branches={c: [c] for c in classes})]
    validation = rows["group"][rows["role"] == "validation"]
    if inner := inner_count(rows[rows["role"] == "train"], classes, recipe):
        return Dataset(rows, classes, steps, inner=inner, reserved=frozenset(validation))
    # A group's name is a hash. It keeps its side as others come, and the last one always tunes.
    groups = sorted(set(validation))[:-1]
    reserved = (name for name in groups if int(name[:8], 16) < recipe.calibration.reserve * 16**8)
    return Dataset(rows, classes, steps, reserved=frozenset(reserved))


def inner_count(train: pd.DataFrame, classes: list[str], recipe: Recipe) -> int:
    """The number of folds to calibrate on. A trained network has seen them all, so it has none."""
    folds = recipe.calibration.folds
    ample = (train.drop_duplicates("group")["label"].value_counts() >= folds).sum()
    frozen = all(features.learn == "frozen" for features in recipe.features.values())
    return folds if folds > 1 and frozen and ample >= (len(classes) if recipe.steps else 2) else 0


def paper_dataset(leak_free: Dataset, split: pd.DataFrame, recipe: Recipe) -> Dataset:
    """The same images under a paper's protocol, in which every row counts as its own lesion."""
    rows = split.drop_duplicates(["content", "label"]).sort_values("image")[COLUMNS]
    if recipe.paper.resample_before_split:
        rows = resample(with_targets(rows, leak_free.steps[0]), leak_free.steps[0], recipe)[COLUMNS]
    if recipe.paper.split == "image" or recipe.paper.resample_before_split:
        rows = rows.sample(frac=1, random_state=recipe.split.seed)
    rows = rows.reset_index(drop=True)
    by_class = rows.groupby("label")
    place = by_class.cumcount() / by_class["label"].transform("size")
    ends = [1 - recipe.split.test - recipe.split.validation, 1 - recipe.split.test]
    roles = np.array(["train", "validation", "test"])[np.searchsorted(ends, place, side="right")]
    rows = rows.assign(role=roles, group=rows.index.astype(str), variant=0)
    if rows["role"].nunique() < 3:
        raise LesionError("There are too few images for the paper's protocol.")
    return Dataset(rows, leak_free.classes, leak_free.steps, paper=True)


def with_targets(rows: pd.DataFrame, step: Step) -> pd.DataFrame:
    """The rows of the step's classes, with the number of their branch as `target`."""
    branch_of = {name: n for n, names in enumerate(step.branches.values()) for name in names}
    rows = rows[rows["label"].isin(list(branch_of))]
    return rows.assign(target=rows["label"].map(branch_of).astype(int))
