"""The stages, as Prefect tasks. They run on the driver, and the store decides what is done."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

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
from lesion_core.extraction.passes import ExtractionPlan
from lesion_core.job import Job
from lesion_core.machine.gpus import gpus
from lesion_core.pipeline.duration import estimate, in_words, lesson_cost
from lesion_tasks.cluster import Cluster
from lesion_tasks.fanout import fan_out
from lesion_tasks.progress import progress

if TYPE_CHECKING:
    from lesion_core.pipeline.study import Study

log = logging.getLogger(__name__)
_WORTH_AN_ESTIMATE = 30


def stage(name: str) -> Callable[[Callable[..., Any]], Any]:
    return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)


@contextmanager
def logs_to_prefect() -> Iterator[None]:
    """Show our own log lines in Prefect's UI too."""
    handler, loggers = (
        APILogHandler(),
        list(map(logging.getLogger, ("lesion_core", "lesion_tasks"))),
    )
    # Lines that workers send arrive on a thread that belongs to no run.
    handler.addFilter(lambda _: FlowRunContext.get() is not None)
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


@contextmanager
def _tracked(job: Job, title: str) -> Iterator[Callable[[int, int], None]]:
    """Progress on standard error and in Prefect's UI, and the time for the report."""
    start = time.perf_counter()
    artifact: Any = create_progress_artifact(0, description=title)
    with progress(title, lambda share: update_progress_artifact(artifact, 100 * share)) as update:
        yield update
    job.seconds[title] += time.perf_counter() - start


def _map(
    job: Job, cluster: Cluster, title: str, function: Callable[..., Any], calls: Sequence[Any]
) -> list[Any]:
    if not calls:
        return []
    with _tracked(job, title) as update:
        done = itertools.count(1)
        return cluster.map(function, calls, lambda: update(next(done), len(calls)))


def announce(job: Job, cluster: Cluster) -> None:
    if (guess := estimate(job)).seconds() < _WORTH_AN_ESTIMATE:  # no need to start a cluster
        return
    if (seconds := guess.seconds(*cluster.power())) >= _WORTH_AN_ESTIMATE:
        log.info("Estimate: roughly %s for the images and networks.", in_words(seconds))


@stage("Extract")
def extract(job: Job, cluster: Cluster, plan: Callable[[], ExtractionPlan], title: str) -> None:
    if not (work := plan()).items:
        return
    job.require_sources(work)
    if not cluster.local:
        publish((encoder.weights for encoder in work.extraction.encoders), job.workspace.weights)
    shards, done = work.shards(cluster.size(), 1024 if cluster.local and gpus() else 64), 0
    with _tracked(job, title) as update:
        for receipt in fan_out(cluster, shards):
            job.record(receipt)
            done += len(receipt.computed) + len(receipt.set_aside)
            update(done, len(work.items))


@stage("Split")
def split(job: Job) -> "Study":
    study = job.study()
    study.ledger.record(study.split)
    return study


@stage("Learn networks")
def learn_networks(job: Job, cluster: Cluster, plan: Callable[[], list[Any]]) -> None:
    from lesion_core.learning.networks.training import learn

    lessons = plan()
    if not cluster.local:
        publish((lesson.start for lesson in lessons if lesson.start), job.workspace.weights)
    lessons.sort(key=lesson_cost, reverse=True)
    _map(job, cluster, "Learn networks", learn, [(lesson,) for lesson in lessons])
    job.relearned.update(lesson.key for lesson in lessons)


@stage("Reduce")
def reduce(study: "Study", cluster: Cluster) -> None:
    from lesion_core.learning.reductions import share
    from lesion_core.learning.systems import shared_reductions

    calls = [(alike, own.rows) for own in study.experiments() for alike in shared_reductions(own)]
    _map(study.job, cluster, "Reduce", share, calls)


@stage("Train")
def train(study: "Study", cluster: Cluster) -> None:
    """Fit and score the systems side by side, then save the chosen one and its report."""
    from lesion_core.evaluation.assessment import train_and_assess, with_ensembles
    from lesion_core.learning.reductions import unshare
    from lesion_core.learning.systems import refit_system
    from lesion_core.pipeline import assembly
    from lesion_core.report.public import write_report
    from lesion_core.report.summary import summarise

    job, experiments = study.job, study.experiments()
    systems = [system for system in study.recipe.systems if system.classifier != "ensemble"]
    calls = list(itertools.product(experiments, systems))
    results = iter(_map(job, cluster, "Train", train_and_assess, calls))
    unshare(study.workspace)
    assessed = [
        with_ensembles(experiment, {system.title: next(results) for system in systems})
        for experiment in experiments
    ]
    assembly.save(study, experiments[0], assessed[0], study.evaluated_id())
    for refit in study.refits():
        chosen = assembly.members(study.recipe, assembly.choose(assessed[0]))
        _map(job, cluster, "Refit", refit_system, [(refit, system) for system in chosen])
        assembly.save(study, refit, assessed[0], study.model_id())
    write_report(study.workspace.reports / study.model_id(), summarise(study, assessed))


@stage("Promote")
def promote(study: "Study") -> None:
    study.job.outcome = study.conclude()


@stage("Predict")
def predict(job: Job) -> None:
    from lesion_core.pipeline.unlabelled import write_predictions

    job.outcome |= write_predictions(job)


@stage("Publish results")
def publish_results(job: Job) -> dict[str, Any]:
    result = job.finish()
    counts = {name: result[name] for name in ("images", "computed", "reused")}
    create_table_artifact([counts | {"set aside": len(result["failed"])}], description="Images")
    if result["failed"]:
        create_table_artifact(result["failed"][:200], description="Files set aside")
    if "systems" in result:
        rows = [
            {
                "system": system["name"],
                "balanced accuracy": f"{system['balanced_accuracy']:.3f}",
                "95% interval": "{:.3f} to {:.3f}".format(*system["interval"]),
            }
            for system in result["systems"]
        ]
        create_table_artifact(rows, key="lesionflow-results", description=result["headline"])
    return result
