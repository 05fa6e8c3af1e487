"""The stages, as Prefect tasks. Each takes values and returns values, and runs on the driver."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from prefect import task
from prefect.artifacts import (
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler

from lesion_core.encoders.weights import publish
from lesion_core.extraction.plan import ExtractionPlan
from lesion_core.extraction.shard import ShardResult
from lesion_core.machine.gpus import gpus
from lesion_core.pipeline.duration import estimate_duration, in_words, training_cost
from lesion_core.pipeline.outcome import Outcome, RunResult, Tally, finish
from lesion_core.pipeline.plan import Plan
from lesion_core.pipeline.request import Folding
from lesion_core.store.workspace import Workspace
from lesion_core.use.snapshot import Snapshot
from lesion_tasks.cluster import Cluster
from lesion_tasks.fanout import fan_out
from lesion_tasks.progress import progress

if TYPE_CHECKING:  # extraction alone must not wait for these imports
    from lesion_core.evaluation.assessment import Assessed
    from lesion_core.learning.networks.task import TrainingTask
    from lesion_core.learning.systems import Experiment
    from lesion_core.pipeline.study import Study
    from lesion_core.use.grouping import Pictures
    from lesion_core.use.model import Model

log = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_WORTH_AN_ESTIMATE = 30  # seconds


def stage(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Run a function as a Prefect task. Its arguments are wrapped, or Prefect would walk through
    every row of them in search of futures."""

    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
    def run(call: Callable[[], Any]) -> Any:
        return call()

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        return functools.wraps(function)(lambda *a, **k: run(functools.partial(function, *a, **k)))

    return decorate


@contextmanager
def logs_to_prefect() -> Iterator[None]:
    """Show our own log lines in Prefect's UI too."""
    handler = APILogHandler()
    # Lines that workers send arrive on a thread that belongs to no run.
    handler.addFilter(lambda _: FlowRunContext.get() is not None)
    for logger in (loggers := list(map(logging.getLogger, ("lesion_core", "lesion_tasks")))):
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def _progress(title: str) -> AbstractContextManager[Callable[[int, int], None]]:
    """Progress on standard error, and in Prefect's UI."""
    artifact: Any = create_progress_artifact(0, description=title)
    return progress(title, lambda share: update_progress_artifact(artifact, 100 * share))


def _map(
    cluster: Cluster, title: str, function: Callable[..., Any], calls: Sequence[Any]
) -> list[Any]:
    if not calls:
        return []
    with _progress(title) as update:
        done = itertools.count(1)
        return cluster.map(function, calls, lambda: update(next(done), len(calls)))


def announce(plan: Plan, cluster: Cluster) -> None:
    """Log how long a long run will take."""
    if (duration := estimate_duration(plan)).seconds() < _WORTH_AN_ESTIMATE:
        return  # without starting a cluster to ask for its size
    if (seconds := duration.seconds(*cluster.cores_and_gpus())) >= _WORTH_AN_ESTIMATE:
        log.info("Estimate: roughly %s.", in_words(seconds))


@stage("Extract")
def extract(plan: ExtractionPlan, cluster: Cluster, title: str) -> list[ShardResult]:
    plan.require_sources()
    if not cluster.local:
        publish((encoder.weights for encoder in plan.extraction.encoders), plan.workspace.weights)
    shards, results = plan.shards(cluster.size(), 1024 if cluster.local and gpus() else 64), []
    with _progress(title) as update:
        done = 0
        for result in fan_out(cluster, shards):
            results.append(result)
            update(done := done + len(result.computed) + len(result.set_aside), len(plan.items))
    return results


@stage("Group")
def group(snapshot: Snapshot) -> "Pictures":
    """Search the new pictures for those that belong with them, and keep what each block finds."""
    from lesion_core.use.grouping import Pictures

    pictures = Pictures(snapshot)
    if due := len(pictures.due):
        with _progress("Group") as update:
            for done in itertools.accumulate(pictures.search()):
                pictures.stored.save()
                update(done, due)
    return pictures


@stage("Split")
def split(pictures: "Pictures", folding: Folding | None) -> "Study":
    """Split the groups, and record their roles for good."""
    from lesion_core.pipeline.study import Study

    study = Study.of(pictures, folding)
    if not folding:
        study.ledger.record(study.split)
    return study


@stage("Learn networks")
def train_networks(tasks: Sequence["TrainingTask"], cluster: Cluster) -> None:
    from lesion_core.learning.networks.training import train_networks

    if not cluster.local:
        publish((t.start for t in tasks if t.start), Workspace(tasks[0].workspace).weights)
    longest_first = sorted(tasks, key=training_cost, reverse=True)
    _map(cluster, "Learn networks", train_networks, list(zip(longest_first)))


@stage("Reduce")
def reduce(experiments: Sequence["Experiment"], cluster: Cluster) -> None:
    from lesion_core.learning.reductions import share
    from lesion_core.learning.systems import shared_reductions

    parts = [part for e in experiments for part in (e, *e.inner) if not part.is_scored()]
    calls = [(alike, part.rows) for part in parts for alike in shared_reductions(part)]
    _map(cluster, "Reduce", share, calls)


@stage("Train")
def train(experiments: Sequence["Experiment"], cluster: Cluster) -> list[dict[str, "Assessed"]]:
    """Fit and score every system of every experiment, side by side."""
    from lesion_core.evaluation.assessment import assess
    from lesion_core.learning.reductions import unshare
    from lesion_core.learning.systems import score_system

    calls = [(part, s) for e in experiments for s in e.systems for part in (e, *e.inner)]
    scored = iter(_map(cluster, "Train", score_system, calls))
    unshare(Workspace(experiments[0].workspace))
    return [
        assess(e, {s.title: [next(scored) for _ in (e, *e.inner)] for s in e.systems})
        for e in experiments
    ]


@stage("Refit")
def refit(experiment: "Experiment", assessed: dict[str, "Assessed"], cluster: Cluster) -> None:
    from lesion_core.learning.systems import fit_system
    from lesion_core.pipeline.models import chosen_members

    systems = chosen_members(experiment.recipe, assessed)
    _map(cluster, "Refit", fit_system, [(experiment, system) for system in systems])


@stage("Save")
def save(
    study: "Study", assessed: list[dict[str, "Assessed"]], seconds: dict[str, dict[str, float]]
) -> None:
    """Write the report. Unless this is a cross-validation, save the chosen system as a model."""
    from lesion_core.pipeline import models, reporting

    if study.folds:
        return reporting.report_folds(study, assessed)
    for dataset in filter(None, [study.dataset, study.refit]):
        models.make_model(study, dataset, assessed[0])
    return reporting.report_run(study, assessed, seconds)


@stage("Promote")
def promote(study: "Study", unattended: bool) -> Outcome:
    from lesion_core.pipeline.conclusion import conclude

    return conclude(study, unattended)


@stage("Predict")
def predict(snapshot: Snapshot, model: "Model") -> Outcome:
    from lesion_core.pipeline.unlabelled import predict_unlabelled

    return predict_unlabelled(snapshot, model)


@stage("Publish results")
def publish_results(snapshot: Snapshot, goal: str, outcome: Outcome, tally: Tally) -> RunResult:
    result = finish(snapshot, goal, outcome, tally)
    counts = {
        "images": result["images"],
        "computed": result["computed"],
        "reused": result["reused"],
    }
    create_table_artifact([counts | {"set aside": len(result["failed"])}], description="Images")
    if result["failed"]:
        create_table_artifact(result["failed"][:200], description="Files set aside")
    if "systems" in result:
        rows = [
            {
                "system": system["name"],
                "balanced accuracy": format(system["balanced_accuracy"], ".3f"),
                "95% interval": " to ".join(format(end, ".3f") for end in system["interval"]),
            }
            for system in result["systems"]
        ]
        create_table_artifact(rows, key="lesionflow-results", description=result["headline"])
    return result
