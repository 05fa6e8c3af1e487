"""The sentences that state an evaluation's result and its limits."""

import pandas as pd

from lesion_core.catalog.identity import Grouping, count
from lesion_core.evaluation.results import Metrics

FEWEST_LESIONS = 5


def headline(test: Metrics, rows: pd.DataFrame, grouping: Grouping, how: str = "") -> str:
    """`how` says how the rows were held out, if not by one split."""
    counts = count(rows)
    patients = counts["patients"]
    whose = f" of {patients:,} patients" if patients else ""
    score, classes = test.balanced_accuracy, list(test.classes)
    scored = sum(metrics.images > 0 for metrics in test.classes.values())
    of = f"{scored}" if scored == len(classes) else f"{scored} of {len(classes)}"
    kind = "groups" if grouping.grouped_by == "picture" else "lesions"
    synthetic = "synthetic " if is_synthetic(classes) else ""
    text = (
        f"Balanced accuracy {score.value:.3f} (95% interval {score.low:.3f} to "
        f"{score.high:.3f}) on {counts[kind]:,} held-out {synthetic}{kind}{whose} "
        f"in {of} classes{how}."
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
        f"{name} is too small to evaluate: it has {size} test lesions, fewer than {FEWEST_LESIONS}"
        + (", and its recall in the average is a rough one." if size else ", so is in no average.")
        for name, size in too_small.items()
    ]
