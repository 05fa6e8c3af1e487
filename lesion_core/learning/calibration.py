"""Fitting the decision rule. Only a few numbers are fitted, and only on validation rows."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize, minimize_scalar

from lesion_core.evaluation.metrics import balanced_loss
from lesion_core.learning.dataset import Dataset
from lesion_core.learning.decision import LEVELS, adjusted, answer, evidence, patient_codes
from lesion_core.learning.inference import Fitted, log_softmax
from lesion_core.learning.referral import referred_classes
from lesion_core.recipes.schema import Recipe

_USUAL_LIFT, _PULL = 0.4, 2
_PRIOR_LESIONS = 20  # a class's own counts take over from everyone's after about this many


def fit_rule(dataset: Dataset, recipe: Recipe, scores: np.ndarray) -> Fitted:
    """`scores` are those of the validation rows."""
    train, rows = dataset.part("train"), dataset.part("validation")
    truth, codes = dataset.targets(rows), patient_codes(rows)
    known = np.isin(truth, dataset.targets(train))  # no setting can help a class never trained on

    def loss(values: np.ndarray) -> float:
        return balanced_loss(truth[known], values[known]) if known.any() else 0.0

    prior = np.log(np.bincount(dataset.targets(train), minlength=len(dataset.classes)) + 0.5)
    prior -= prior.mean()

    # Even on balanced weights a classifier learns a rare class's few images by heart, and so
    # underrates its new ones. One number lifts rare classes by their rarity. The pull towards
    # no change keeps a handful of easy lesions from making the model certain.
    def unbalance(values: np.ndarray) -> float:
        pull = (values[0] ** 2 + 4 * (values[1] - _USUAL_LIFT) ** 2) * _PULL / len(rows)
        return loss(np.exp(values[0]) * scores - values[1] * prior) + pull

    warmth, lift = minimize(unbalance, [0.0, 0.0], bounds=[(-3, 3), (0, 2)]).x
    rule: Fitted = {"temperature": np.exp(warmth), "offsets": -lift * prior}
    scaled = adjusted(rule, scores)
    rule["details"] = _likelihood_ratios(dataset, train)
    shift = evidence(rule, codes)
    trust = _lowest(lambda weight: loss(scaled + weight * shift), 0, 1)
    rule["details"] = {name: trust * table for name, table in rule["details"].items()}

    def calibrated(given: np.ndarray) -> tuple[float, np.ndarray]:
        def surprise(values: np.ndarray) -> float:
            logs = log_softmax(np.exp(values[0]) * given + values[1] * prior)
            return -logs[known, truth[known]].sum() + _PULL * (
                values[0] ** 2 + (values[1] - 1) ** 2
            )

        sharpness, power = minimize(surprise, [0.0, 1.0], method="L-BFGS-B").x
        return np.exp(sharpness), power * prior

    # Once for the image alone and once with details, like the thresholds below.
    both = calibrated(scaled), calibrated(scaled + trust * shift)
    rule["sharpness"], rule["prior"] = (np.array([own[at] for own in both]) for at in (0, 1))

    names = referred_classes(dataset.classes, recipe.classes, recipe.refer.classes)
    referred = rule["referred"] = list(map(dataset.classes.index, names))
    rule["thresholds"] = [0.0, 0.0]
    if (ill := np.isin(truth, referred)).any() and len(referred) < len(dataset.classes):
        risks = (answer(rule, scores, c).probabilities[ill][:, referred] for c in (None, codes))
        rule["thresholds"] = [_threshold(risk.sum(1), recipe.refer.sensitivity) for risk in risks]
    return rule


def _lowest(loss: Callable[[float], float], low: float, high: float) -> float:
    return float(minimize_scalar(loss, bounds=(low, high), options={"xatol": 1e-3}).x)


def _threshold(risks: np.ndarray, sensitivity: float) -> float:
    """A new case falls below the k-th lowest of n with a chance of k / (n + 1). With too few
    cases for any k, only referring everything keeps the promise."""
    allowed = int((1 - sensitivity) * (len(risks) + 1) + 1e-9)
    return float(np.sort(risks)[allowed - 1]) if allowed else 0.0


def _likelihood_ratios(dataset: Dataset, train: pd.DataFrame) -> dict[str, np.ndarray]:
    lesions = train.drop_duplicates(["group", "label"])
    targets, tables = dataset.targets(lesions), {}
    for name, codes in patient_codes(lesions).items():
        counts = np.zeros((LEVELS[name], len(dataset.classes)))
        np.add.at(counts, (codes[codes >= 0], targets[codes >= 0]), 1)
        if name == "age":
            counts = gaussian_filter1d(counts, 0.6, axis=0)
        overall = (counts.sum(1, keepdims=True) + 1) / (counts.sum() + len(counts))
        own = (counts + _PRIOR_LESIONS * overall) / (counts.sum(0) + _PRIOR_LESIONS)
        tables[name] = np.pad(np.log(own / overall) * counts.any(), ((0, 1), (0, 0)))
    return tables
