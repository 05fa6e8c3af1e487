"""The sentences that state an evaluation's result and its limits."""

from lesion_core.catalog.identity import Grouping
from lesion_core.evaluation.results import Metrics

FEWEST_LESIONS = 5


def headline(test: Metrics, lesions: int, grouping: Grouping) -> str:
    score, classes = test.balanced_accuracy, list(test.classes)
    scored = sum(metrics.images > 0 for metrics in test.classes.values())
    of = f"{scored}" if scored == len(classes) else f"{scored} of {len(classes)}"
    kind = "groups" if grouping.grouped_by == "picture" else "lesions"
    synthetic = "synthetic " if is_synthetic(classes) else ""
    text = (
        f"Balanced accuracy {score.value:.3f} (95% interval {score.low:.3f} to "
        f"{score.high:.3f}) on {lesions:,} held-out {synthetic}{kind} in {of} classes."
    )
    if grouping.grouped_by != "lesion":
        which = "The images" if kind == "groups" else f"{grouping.without_lesion_id:,} images"
        text += (
            f" {which} have no lesion or patient id, so their groups were estimated from the "
            "pictures: where that missed a second photograph of a lesion, the figure is too high."
        )
    return text


def is_synthetic(classes: list[str]) -> bool:
    return all(name.startswith("synthetic") for name in classes)


def small_class_notes(too_small: dict[str, int]) -> list[str]:
    return [
        f"{name} is too small to evaluate: it has {count} test lesions, fewer than {FEWEST_LESIONS}"
        + (", and its recall in the average is a rough one." if count else ", so is in no average.")
        for name, count in too_small.items()
    ]
