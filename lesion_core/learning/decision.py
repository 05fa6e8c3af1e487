"""From a system's scores to the answer: the decision, probabilities and the referral."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lesion_core.catalog.vocabulary import SEXES, SITES
from lesion_core.learning.inference import Fitted, log_softmax, softmax

AGE_BANDS = 10
LEVELS = {"age": AGE_BANDS, "sex": len(SEXES), "site": len(SITES)}


class Answer(NamedTuple):
    decisions: np.ndarray  # the class that is best for balanced accuracy
    probabilities: np.ndarray  # calibrated, so for classes as common as they were in training
    balanced: np.ndarray  # for equally common classes: their arg-max is the decision
    refer: np.ndarray | None


def patient_codes(details: Mapping[str, Sequence[Any]]) -> dict[str, np.ndarray]:
    """Age, sex and site as levels; -1 where they are not given."""
    ages = np.asarray(details["age"], float)
    codes = {"age": np.where(np.isnan(ages), -1, np.minimum(ages // 10, AGE_BANDS - 1))}
    for name, levels in (("sex", list(SEXES)), ("site", list(SITES))):
        codes[name] = np.array([levels.index(v) if v in levels else -1 for v in details[name]])
    return {name: values.astype(int) for name, values in codes.items()}


def evidence(rule: Fitted, codes: Mapping[str, np.ndarray]) -> np.ndarray:
    """Log likelihood ratios of the details. Each table's last row, for "not given", is zero, so
    a model loses nothing for having learned them."""
    return np.sum([rule["details"][name][codes[name]] for name in LEVELS], axis=0)


def adjusted(rule: Fitted, scores: np.ndarray) -> np.ndarray:
    """A system's scores as log probabilities for equally common classes."""
    return log_softmax(rule["temperature"] * scores + rule["offsets"])


def answer(
    rule: Fitted, scores: np.ndarray, codes: Mapping[str, np.ndarray] | None = None
) -> Answer:
    scores = adjusted(rule, scores)
    informed = np.zeros(len(scores), int)
    if codes is not None:
        shift = evidence(rule, codes)
        scores, informed = scores + shift, shift.any(1).astype(int)
    scores = log_softmax(scores)
    probabilities = softmax(rule["sharpness"][informed, None] * scores + rule["prior"][informed])
    decisions, refer = scores.argmax(1), None
    if referred := rule["referred"]:
        risk = probabilities[:, referred].sum(1)
        refer = (risk >= np.array(rule["thresholds"])[informed]) | np.isin(decisions, referred)
    return Answer(decisions, probabilities, np.exp(scores), refer)
