"""What a run returns, and what it leaves behind for `status` and for the next run."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from lesion_core import __version__
from lesion_core.errors import LesionError
from lesion_core.extraction.shard import ShardResult
from lesion_core.store.history import History, now
from lesion_core.store.keys import checksum, key_of
from lesion_core.use.snapshot import Snapshot

_PATHS = ("report", "metrics", "model", "predictions", "test_predictions")


class SystemScore(TypedDict):
    name: str
    balanced_accuracy: float | None
    interval: list[float | None]
    paper_protocol_with_leaks: NotRequired[float | None]
    folds: NotRequired[list[float]]


class Outcome(TypedDict, total=False):
    """The keys that training adds to a run's result, then those that a schedule adds."""

    headline: str
    classes: dict[str, int]
    unlabelled: int
    referred_classes: list[str]
    grouped_by: str
    groups: dict[str, int]
    systems: list[SystemScore]
    split: dict[str, dict[str, Any]]
    folds: list[dict[str, Any]]
    comparisons: list[dict[str, Any]]
    test_predictions: str
    report: str
    metrics: str
    model: str
    current_model: str | None
    notes: list[str]
    predictions: str
    predicted: int


class RunResult(Outcome):
    images: int
    computed: int
    reused: int
    failed: list[dict[str, str]]
    skipped: dict[str, int]
    seconds: dict[str, dict[str, float]]


@dataclass
class Tally:
    """The work of one run so far."""

    computed: set[str] = field(default_factory=set)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    worker_seconds: Counter[str] = field(default_factory=Counter)

    def add(self, result: ShardResult) -> None:
        self.computed.update(result.computed)
        self.worker_seconds.update(result.seconds)

    @property
    def seconds(self) -> dict[str, dict[str, float]]:
        return {"stages": dict(self.stage_seconds), "workers": dict(self.worker_seconds)}


def finish(snapshot: Snapshot, goal: str, outcome: Outcome, tally: Tally) -> RunResult:
    """Record the end of a run, and give its result."""
    files, failed = snapshot.files, snapshot.failed
    if not files:
        example = f" {failed[0].path}: {failed[0].reason}." if failed else ""
        raise LesionError(f"None of the {len(failed)} images can be used.{example}")
    if outcome and goal != "crossval":
        last = snapshot.workspace.state("last")
        if last.latest() != (record := {"inputs": _inputs(snapshot, goal), "outcome": outcome}):
            last.replace_json(record)
    if goal != "crossval":  # its recipe may not be the workspace's
        write_summary(snapshot, finished=True)
    computed = len(tally.computed - snapshot.set_aside.keys())
    return {
        "images": len(files) + len(failed),
        "computed": computed,
        "reused": len(files) - computed,
        "failed": [failure._asdict() for failure in failed],
        "skipped": dict(snapshot.collection.listing.skipped),
        "seconds": tally.seconds,
        **outcome,
    }


def write_summary(snapshot: Snapshot, finished: bool) -> None:
    """Store what `lesion status` shows, so that it need not work it out."""
    document = snapshot.workspace.state("summary")
    document.versions()
    document.replace_json(
        {
            "time": now(),
            "finished": finished,
            "recipe": snapshot.recipe.name,
            "images": len(snapshot.files) + len(snapshot.failed),
            "failed": [failure._asdict() for failure in snapshot.failed],
            "skipped": snapshot.collection.listing.skipped,
            "features": snapshot.specs.columns(),
        }
    )


def last_outcome(snapshot: Snapshot, goal: str) -> Outcome | None:
    """The last run's outcome, if nothing has changed. This saves reading tables and splitting."""
    last = snapshot.workspace.state("last").latest()
    if not last or last["inputs"] != _inputs(snapshot, goal):
        return None
    paths = (last["outcome"].get(name) for name in _PATHS)
    return last["outcome"] if all(map(snapshot.workspace.fs.exists, filter(None, paths))) else None


def _inputs(snapshot: Snapshot, goal: str) -> str:
    """A hash of all that decides an outcome."""
    files = checksum("\n".join(f"{file.url} {file.content}" for file in snapshot.files).encode())
    tables = list(map(checksum, snapshot.collection.tables.values()))
    state = snapshot.workspace.url, len(History(snapshot.workspace).events)
    how = snapshot.recipe, snapshot.specs.feature_keys(), snapshot.specs.trains_edges
    return key_of(
        __version__, files, tables, snapshot.collection.setup.apart, how, state, goal == "schedule"
    )
