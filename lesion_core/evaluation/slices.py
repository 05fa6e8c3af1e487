"""Figures for parts of the rows: by source, sex, site and age, or by any column of the tables."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lesion_core.catalog.cells import heading
from lesion_core.errors import LesionError
from lesion_core.evaluation.intervals import ClusterBootstrap, estimate
from lesion_core.evaluation.metrics import balanced_accuracy
from lesion_core.evaluation.results import NOTHING, SliceMetrics
from lesion_core.learning.decision import Answer

if TYPE_CHECKING:
    from lesion_core.catalog.join import Catalog

log = logging.getLogger(__name__)
Slices = Mapping[str, pd.Series]  # categories in their order, for each image
FEWEST_LESIONS, _FEWEST_REFERABLE = 10, 5
_MOST_VALUES, _MOST_NUMBERS, _BANDS = 30, 10, 4
_SKIN_TONE = re.compile("skin(tone|type|colou?r)|fitzpatrick|phototype|^fst$")
_SCALE = re.compile(
    r"([\d\W_]|(?<=\d)e|\b(i{1,3}|i?v|vi|type|fst|very|light|fair|medium|brown|dark)\b)*", re.I
)


def slices_of(catalog: "Catalog", asked: Sequence[str]) -> dict[str, pd.Series]:
    """Any column but a scale of skin tone must be asked for, since they could hold names."""
    ages = pd.cut(
        catalog.images["age"], [-1, 39.9, 59.9, 200], labels=["under 40", "40 to 59", "60 and over"]
    )
    tones = [title for title in catalog.headings if _SKIN_TONE.search(heading(title))]
    usual = ["source", "sex", "site"]
    for title in tones:
        if title in asked or all(map(_SCALE.fullmatch, set(catalog.column(title)))):
            usual.append(title)
        else:
            log.warning(
                "The column %r holds more than a scale. To slice by it, give --slice.", title
            )
    names = {heading(name): name for name in (*usual, *asked) if heading(name) != "age"}
    slices = {}
    for name in names.values():
        slices[name] = values = _ordered(catalog.column(name))
        if (count := len(values.cat.categories)) > _MOST_VALUES:
            if name in asked:
                raise LesionError(
                    f"The column {name!r} has {count:,} values, and slices allow {_MOST_VALUES}."
                )
            commonest = values.value_counts().index[:_MOST_VALUES]
            slices[name] = values.cat.set_categories(sorted(commonest))
    return slices | {"age": ages}


def _ordered(cells: pd.Series) -> pd.Series:
    """Numbers are sorted as numbers, and many of them are put into bands."""
    names = pd.Series(sorted(set(cells) - {""}), dtype=object)
    numbers = pd.to_numeric(names.str.replace(",", "."), errors="coerce")
    if not np.isfinite(numbers.astype(float)).all() or names.empty:
        return cells.where(cells != "").astype(pd.CategoricalDtype(names))
    if len(names) <= _MOST_NUMBERS:
        return cells.where(cells != "").astype(pd.CategoricalDtype(names[np.argsort(numbers)]))
    values = cells.map(dict(zip(names, numbers, strict=True))).astype(float)
    edges = np.unique(np.nanquantile(values, np.linspace(0, 1, _BANDS + 1), method="nearest"))
    labels = [
        f"{'over ' * bool(n)}{a:.12g} to {b:.12g}"
        for n, (a, b) in enumerate(itertools.pairwise(edges))
    ]
    return pd.cut(values, edges, labels=labels, include_lowest=True)


def by_slice(
    rows: pd.DataFrame, values: pd.Series, truth: np.ndarray, answer: Answer, ill: np.ndarray
) -> dict[str, SliceMetrics]:
    """`ill` marks the rows that should be referred."""
    found = {}
    for value in values.cat.categories:
        if not (inside := (values == value).to_numpy()).any():
            continue
        lesions, referable = (rows["lesion"][mask].nunique() for mask in (inside, inside & ill))
        balanced = accuracy = referral = NOTHING
        if lesions >= FEWEST_LESIONS:
            draws, called = ClusterBootstrap(rows["group"][inside]), answer.decisions[inside]
            balanced = estimate(balanced_accuracy(truth[inside], called, draws))
            accuracy = estimate(draws.share(truth[inside] == called, inside[inside]))
            if answer.refer is not None and referable >= _FEWEST_REFERABLE:
                referral = estimate(draws.share(answer.refer[inside], ill[inside]))
        found[value] = SliceMetrics(
            images=int(inside.sum()),
            lesions=lesions,
            classes=len(set(truth[inside])),
            balanced_accuracy=balanced,
            accuracy=accuracy,
            referable_lesions=referable,
            referral_sensitivity=referral,
            too_small=lesions < FEWEST_LESIONS,
        )
    return found
