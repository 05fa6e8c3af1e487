"""Fitting the decision rule. Only a few numbers are fitted, on rows that the system did not see."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize, minimize_scalar

from lesion_core.learning.dataset import Dataset
from lesion_core.learning.decision import LEVELS, DecisionRule, evidence, patient_details
from lesion_core.learning.maths import balanced_loss, log_softmax
from lesion_core.learning.referral import fewest_for, referred_classes
from lesion_core.recipes.schema import Recipe

_USUAL_ADJUSTMENT, _PENALTY = 0.4, 2
_PRIOR_LESIONS = 20  # the weight of the overall distribution in each class's


class Tuning:
    """The rows that a dataset's systems are chosen and calibrated on: each inner fold's held-out
    rows, or else the tuning rows."""

    def __init__(self, dataset: Dataset, inner: Sequence[Dataset] = ()) -> None:
        parts = [(fold.part("train"), fold.part("test")) for fold in inner]
        parts = parts or [(dataset.part("train"), dataset.tuning)]
        self.dataset, self.rows = dataset, pd.concat([held for _, held in parts])
        self.truth = dataset.targets(self.rows)
        # No setting can help a class that was never trained on.
        self.known = np.concatenate([held["label"].isin(train["label"]) for train, held in parts])
        self.log_ratios = _likelihood_ratios(dataset, dataset.part("train"))
        self.evidence = np.concatenate(
            [
                evidence(_likelihood_ratios(dataset, train), patient_details(held))
                for train, held in parts
            ]
        )


def fit_rule(tuning: Tuning, recipe: Recipe, scores: np.ndarray) -> DecisionRule:
    """`scores` are those of the tuning rows."""
    dataset, rows, truth, known = tuning.dataset, tuning.rows, tuning.truth, tuning.known
    train = dataset.part("train")

    def loss(values: np.ndarray) -> float:
        return balanced_loss(truth[known], values[known]) if known.any() else 0.0

    prior = np.log(np.bincount(dataset.targets(train), minlength=len(dataset.classes)) + 0.5)
    prior -= prior.mean()

    # Even with balanced weights, a classifier overfits a rare class and underrates its new images.
    # The logit adjustment raises each class by its rarity. The penalty keeps a handful of easy
    # lesions from making the model certain.
    def adjusted_loss(values: np.ndarray) -> float:
        penalty = (values[0] ** 2 + 4 * (values[1] - _USUAL_ADJUSTMENT) ** 2) * _PENALTY / len(rows)
        return loss(np.exp(values[0]) * scores - values[1] * prior) + penalty

    log_scale, adjustment = minimize(adjusted_loss, [0.0, 0.0], bounds=[(-3, 3), (0, 2)]).x
    adjusted = log_softmax(np.exp(log_scale) * scores - adjustment * prior)
    log_ratios, shift = tuning.log_ratios, tuning.evidence
    trust = minimize_scalar(
        lambda weight: loss(adjusted + weight * shift), bounds=(0, 1), options={"xatol": 1e-3}
    ).x

    def calibrate(given: np.ndarray) -> np.ndarray:
        def log_loss(values: np.ndarray) -> float:
            logs = log_softmax(np.exp(values[0]) * given + values[1] * prior)
            penalty = _PENALTY * (values[0] ** 2 + (values[1] - 1) ** 2)
            return -logs[known, truth[known]].sum() + penalty

        return minimize(log_loss, [0.0, 1.0], method="L-BFGS-B").x

    log_sharpness, power = np.transpose([calibrate(adjusted), calibrate(adjusted + trust * shift)])
    names = referred_classes(dataset.classes, recipe.classes, recipe.refer)
    rule = DecisionRule(
        inverse_temperature=np.exp(log_scale),
        logit_adjustment=-adjustment * prior,
        log_ratios={name: trust * table for name, table in log_ratios.items()},
        sharpness=np.exp(log_sharpness),
        prior=power[:, None] * prior,
        referred=list(map(dataset.classes.index, names)),
    )
    if not (ill := np.isin(truth, rule.referred)).any() or len(names) == len(dataset.classes):
        return rule
    # The second threshold serves only images that come with details, so it is set on those.
    informed = ill & shift.any(1)
    if rows["group"][informed].nunique() < fewest_for(recipe.refer.sensitivity):
        informed = ill
    thresholds = []
    for among, given in ((ill, None), (informed, trust * shift)):
        risks = rule.weighed(scores, given).probabilities[:, rule.referred].sum(1)
        thresholds.append(_threshold(risks[among], rows["group"][among], recipe.refer.sensitivity))
    return rule.replace(thresholds=tuple(thresholds))


def _threshold(risks: np.ndarray, groups: pd.Series, sensitivity: float) -> float:
    """Conformal risk control over groups: the highest threshold that would miss few enough, if one
    more group were missed whole. With too few groups for any it is 0, which refers everything."""
    weights = 1 / groups.map(groups.value_counts()).to_numpy()
    order = np.argsort(risks, kind="stable")
    missed_below = np.cumsum(weights[order]) - weights[order]
    allowed = missed_below + 1 <= (1 - sensitivity) * (weights.sum() + 1) + 1e-9
    return float(risks[order][allowed].max(initial=0))


def _likelihood_ratios(dataset: Dataset, train: pd.DataFrame) -> dict[str, np.ndarray]:
    lesions = train.drop_duplicates(["group", "label"])
    targets, tables = dataset.targets(lesions), {}
    for name, codes in patient_details(lesions).items():
        counts = np.zeros((LEVELS[name], len(dataset.classes)))
        np.add.at(counts, (codes[codes >= 0], targets[codes >= 0]), 1)
        if name == "age":
            counts = gaussian_filter1d(counts, 0.6, axis=0)
        overall = (counts.sum(1, keepdims=True) + 1) / (counts.sum() + len(counts))
        by_class = (counts + _PRIOR_LESIONS * overall) / (counts.sum(0) + _PRIOR_LESIONS)
        tables[name] = np.pad(np.log(by_class / overall) * counts.any(), ((0, 1), (0, 0)))
    return tables
