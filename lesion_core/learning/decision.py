"""From a system's scores to the prediction, the probabilities and the referral."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lesion_core.catalog.vocabulary import SEXES, SITES
from lesion_core.learning.maths import log_softmax, softmax
from lesion_core.store.record import Record, stored_as

AGE_BANDS = 10
LEVELS = {"age": AGE_BANDS, "sex": len(SEXES), "site": len(SITES)}
Details = Mapping[str, np.ndarray]  # age, sex and site as levels; -1 where they are not given


class Answer(NamedTuple):
    decisions: np.ndarray  # the class that is best for balanced accuracy
    probabilities: np.ndarray  # calibrated, so for classes as common as they were in training
    balanced: np.ndarray  # for equally common classes: their arg-max is the decision
    refer: np.ndarray | None


def patient_details(rows: Mapping[str, Sequence[Any]]) -> Details:
    ages = np.asarray(rows["age"], float)
    codes = {"age": np.where(np.isnan(ages), -1, np.minimum(ages // 10, AGE_BANDS - 1))}
    for name, levels in (("sex", list(SEXES)), ("site", list(SITES))):
        codes[name] = np.array([levels.index(v) if v in levels else -1 for v in rows[name]])
    return {name: values.astype(int) for name, values in codes.items()}


def evidence(log_ratios: Mapping[str, np.ndarray], details: Details) -> np.ndarray:
    """The summed log likelihood ratios. Each table's last row, for "not given", is zero."""
    return np.sum([log_ratios[name][details[name]] for name in LEVELS], axis=0)


class DecisionRule(Record):
    """`sharpness`, `prior` and `thresholds` each have two entries: one for the image alone, and one
    for an image with age, sex or site."""

    inverse_temperature: float = stored_as("temperature")
    logit_adjustment: np.ndarray = stored_as("offsets")
    log_ratios: dict[str, np.ndarray] = stored_as("details")
    sharpness: np.ndarray
    prior: np.ndarray
    referred: list[int]
    thresholds: tuple[float, float] = (0, 0)  # on the summed probability of the referred classes

    @property
    def lacks_threshold(self) -> bool:
        """Whether it refers everything for want of cases, though some classes are benign."""
        return 0 < len(self.referred) < len(self.logit_adjustment) and not self.thresholds[0]

    def adjusted(self, scores: np.ndarray) -> np.ndarray:
        """A system's scores as log probabilities for equally common classes."""
        return log_softmax(self.inverse_temperature * scores + self.logit_adjustment)

    def answer(self, scores: np.ndarray, details: Details | None = None) -> Answer:
        return self.weighed(scores, None if details is None else evidence(self.log_ratios, details))

    def weighed(self, scores: np.ndarray, shift: np.ndarray | None) -> Answer:
        """`shift` is the evidence of each row's details."""
        scores, informed = self.adjusted(scores), np.zeros(len(scores), int)
        if shift is not None:
            scores, informed = scores + shift, shift.any(1).astype(int)
        scores = log_softmax(scores)
        probabilities = softmax(self.sharpness[informed, None] * scores + self.prior[informed])
        decisions, refer = scores.argmax(1), None
        if self.referred:
            risk = probabilities[:, self.referred].sum(1)
            refer = (risk >= np.array(self.thresholds)[informed]) | np.isin(
                decisions, self.referred
            )
        return Answer(decisions, probabilities, np.exp(scores), refer)
