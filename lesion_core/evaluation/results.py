"""The typed results of an evaluation. Their fields are the keys of `metrics.json`."""

from pydantic import Field

from lesion_core.store.record import Record

Curve = list[list[float]]  # the x values, then the y values


class Estimate(Record):
    """A value and its 95% confidence interval. All are None where the rows cannot give one."""

    value: float | None
    low: float | None
    high: float | None


NOTHING = Estimate(value=None, low=None, high=None)


class ClassMetrics(Record):
    images: int
    sensitivity: Estimate
    specificity: Estimate
    precision: Estimate
    f1: Estimate
    auc: Estimate


class Referral(Record):
    classes: list[str]
    sensitivity: Estimate
    specificity: Estimate


class Metrics(Record):
    """The rates are means over the classes that have images."""

    balanced_accuracy: Estimate
    accuracy: Estimate
    sensitivity: Estimate
    specificity: Estimate
    precision: Estimate
    f1: Estimate
    auc: Estimate
    calibration_error: Estimate
    classes: dict[str, ClassMetrics]
    confusion: list[list[int]]
    refer: Referral | None = Field(default=None, exclude_if=lambda value: value is None)


class StepMetrics(Metrics):
    name: str
    roc: dict[str, Curve]


class SliceMetrics(Record):
    """A slice that is `too_small` has counts, but no figures."""

    images: int
    lesions: int
    classes: int
    balanced_accuracy: Estimate
    accuracy: Estimate
    # Reports of version 0.1 lack these.
    referable_lesions: int = 0
    referral_sensitivity: Estimate = NOTHING
    too_small: bool = False


class Comparison(Record):
    """The balanced accuracy of `first` less that of `second`. The interval and `p` are corrected
    for the number of comparisons."""

    first: str
    second: str
    difference: float
    interval: list[float]
    p: float
    within_noise: bool


class Curves(Record):
    roc: dict[str, Curve]
    precision_recall: dict[str, Curve]
    calibration: Curve


class Validation(Record):
    """On the rows that the system was calibrated on."""

    balanced_accuracy: float
    balanced_loss: float


class SystemResult(Record):
    name: str
    validation: Validation
    test: Metrics
    steps: list[StepMetrics]
    features: list[int]  # the width of each step's input
    milliseconds: float
    published: dict[str, float]
    notes: list[str]


class Evaluation(Record):
    """One system in depth. `test` is from the image alone."""

    test: Metrics
    with_details: Metrics | None  # with age, sex and site
    too_small: dict[str, int]  # the number of lesions in each class that has too few
    slices: dict[str, dict[str, SliceMetrics]]
    curves: Curves
