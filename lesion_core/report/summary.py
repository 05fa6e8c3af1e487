"""All that a report shows, which is also the content of `metrics.json`. It names nobody."""

from typing import TYPE_CHECKING

from pydantic import Field

from lesion_core.catalog.identity import count
from lesion_core.evaluation.results import Comparison, Evaluation, Metrics, SystemResult
from lesion_core.store.record import Record
from lesion_core.use.card import Provenance

if TYPE_CHECKING:
    import pandas as pd


class Counts(Record):
    images: int
    lesions: int
    patients: int | None = None  # if any image has a patient id
    groups: int | None = None
    classes: dict[str, int]

    @classmethod
    def of(cls, rows: "pd.DataFrame", classes: list[str]) -> "Counts":
        by_class = {name: int((rows["label"] == name).sum()) for name in classes}
        return cls(**count(rows), classes=by_class)


class Data(Record):
    grouped_by: str
    without_lesion_id: int
    groups: dict[str, int] | None = None  # by what joins them; reports of version 0.1 lack it
    synthetic: bool
    unlabelled: int
    split: dict[str, Counts]  # by role, or by fold


class Chosen(Evaluation):
    name: str


class FeatureMap(Record):
    features: str
    points: list[list[float]]
    labels: list[str]


class Previous(Record):
    model: str
    name: str
    test: Metrics
    split: dict[str, Counts]
    comparison: Comparison | None = None  # on the test rows that neither has seen


class Seconds(Record):
    stages: dict[str, float]
    workers: dict[str, float]


class Findings(Record):
    """What every report has. Those of version 0.1 lack the fields that have defaults."""

    created: str
    headline: str
    balanced_accuracy: float | None
    classes: list[str]
    referred_classes: list[str] | None = None
    data: Data
    notes: list[str]
    chosen: Chosen
    comparisons: list[Comparison] = Field(default_factory=list)
    methods: str = ""
    provenance: Provenance


class Report(Findings):
    """Of a run."""

    model: str
    systems: list[SystemResult]  # the chosen one first
    paper_protocol: list[SystemResult]
    map: FeatureMap
    previous: Previous | None
    seconds: Seconds


class Pooled(Record):
    """A system's metrics on all held-out rows, and its balanced accuracy in each fold."""

    name: str
    test: Metrics
    folds: list[float] = Field(default_factory=list)


class Compared(Findings):
    """Of a cross-validation, or of models on outside data."""

    title: str
    systems: list[Pooled]
