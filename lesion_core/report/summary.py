"""All that the report shows, which is also the content of `metrics.json`. It names nobody."""

from lesion_core.evaluation.results import Evaluation, Metrics, SystemResult
from lesion_core.store.record import Record
from lesion_core.use.card import Provenance


class SplitCounts(Record):
    images: int
    lesions: int
    classes: dict[str, int]


class Data(Record):
    grouped_by: str
    without_lesion_id: int
    groups: dict[str, int] | None = None  # by what joins them; reports of version 0.1 lack it
    synthetic: bool
    unlabelled: int
    split: dict[str, SplitCounts]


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
    split: dict[str, SplitCounts]


class Seconds(Record):
    stages: dict[str, float]
    workers: dict[str, float]


class Report(Record):
    model: str
    created: str
    headline: str
    balanced_accuracy: float | None
    classes: list[str]
    referred_classes: list[str] | None = None  # reports of version 0.1 lack it
    data: Data
    notes: list[str]
    chosen: Chosen
    systems: list[SystemResult]  # the chosen one first
    paper_protocol: list[SystemResult]
    map: FeatureMap
    previous: Previous | None
    seconds: Seconds
    provenance: Provenance
