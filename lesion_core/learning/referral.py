"""Which classes are referred to a clinician: every one that is not known to be benign."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

from lesion_core.errors import LesionError
from lesion_core.recipes.diagnoses import class_name, diagnosis, is_benign, is_malignant
from lesion_core.recipes.schema import Refer

Labels = Mapping[str, Sequence[str]]  # the labels that a recipe gathers in each class


class ClassSummary(TypedDict):
    classes: dict[str, int]  # the number of images in each
    unlabelled: int
    referred_classes: list[str]


def referred_classes(classes: Sequence[str], labels: Labels, settings: Refer) -> list[str]:
    if named := set(map(_folded, settings.classes)):
        return [name for name in classes if _folded(name) in named]
    return [name for name in classes if not _is_benign(name, labels, settings)]


def passed_over(classes: Sequence[str], labels: Labels, settings: Refer) -> list[str]:
    """The classes that are not known to be benign, and that `refer.classes` leaves out."""
    referred = referred_classes(classes, labels, settings)
    return [n for n in classes if n not in referred and not _is_benign(n, labels, settings)]


def fewest_for(sensitivity: float) -> int:
    """The fewest lesions of referred classes on which a threshold can promise this sensitivity."""
    return math.ceil(1 / (1 - sensitivity) - 1 - 1e-9)


def holds_malignancy(name: str, labels: Labels) -> bool:
    return any(map(is_malignant, [name, *labels.get(name, ())]))


def check_named(classes: Sequence[str], labels: Labels, settings: Refer) -> None:
    """Refuse a name in `refer.classes` that may be meant for a class which it leaves out."""
    present, left_out = set(map(_folded, classes)), passed_over(classes, labels, settings)
    all_known = all(holds_malignancy(name, labels) for name in left_out)
    harmless = all_known and referred_classes(classes, labels, settings)
    for name in settings.classes:
        if left_out and _folded(name) not in present and not (harmless and diagnosis(name)):
            raise LesionError(
                f"Recipe: refer.classes: no image has the class {name!r}, and "
                f"{', '.join(left_out[:10])} would not be referred. Name each class as the labels "
                "do, or list the benign ones in refer.benign."
            )


def _is_benign(name: str, labels: Labels, settings: Refer) -> bool:
    """A recipe that puts an unknown label into a class called benign vouches for it."""
    if _folded(name) in map(_folded, settings.benign):
        return True
    vouched = is_benign(name) or all(map(is_benign, labels.get(name, [name])))
    return vouched and not holds_malignancy(name, labels)


def _folded(name: str) -> str:
    return class_name(name).casefold()


def too_few_to_refer(sensitivity: float) -> str:
    return (
        f"Every image is referred. A threshold for {100 * sensitivity:g}% sensitivity needs "
        f"{fewest_for(sensitivity)} lesions of the referred classes, and there were fewer."
    )
