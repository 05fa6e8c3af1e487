"""Which classes are referred to a clinician: every one that is not known to be benign."""

from collections.abc import Mapping, Sequence

from lesion_core.errors import LesionError
from lesion_core.recipes.diagnoses import class_name, diagnosis, is_benign, is_malignant


def referred_classes(
    classes: Sequence[str], labels: Mapping[str, Sequence[str]], named: Sequence[str] = ()
) -> list[str]:
    """`labels` has the labels that a recipe gathers in each class, and `named` the classes that it
    refers, if it chooses them itself."""
    if named:
        chosen = set(map(_folded, named))
        return [name for name in classes if _folded(name) in chosen]
    return [name for name in classes if not _is_benign(name, labels.get(name, [name]))]


def holds_malignancy(name: str, labels: Sequence[str]) -> bool:
    return any(map(is_malignant, [name, *labels]))


def check_named(
    classes: Sequence[str], labels: Mapping[str, Sequence[str]], named: Sequence[str]
) -> None:
    """A slip of the pen in `refer.classes` must not make a class count as benign."""
    present = set(map(_folded, classes))
    strays = [name for name in named if _folded(name) not in present]
    chosen = referred_classes(classes, labels, named)
    passed_over = [name for name in referred_classes(classes, labels) if name not in chosen]
    if passed_over and (typos := [name for name in strays if not chosen or not diagnosis(name)]):
        raise LesionError(
            f"Recipe: refer.classes: no image has the class {typos[0]!r}, and "
            f"{', '.join(passed_over[:10])} would not be referred. "
            f"Allowed: {', '.join(classes[:30])}"
        )


def _is_benign(name: str, labels: Sequence[str]) -> bool:
    """A recipe that puts an unknown label into a class called benign vouches for it."""
    vouched = is_benign(name) or all(map(is_benign, labels))
    return vouched and not holds_malignancy(name, labels)


def _folded(name: str) -> str:
    return class_name(name).casefold()
