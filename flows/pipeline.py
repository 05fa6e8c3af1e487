"""The flow: the order of the stages."""

from typing import Any

from prefect import flow

from lesion_core.errors import MissingResults
from lesion_core.job import Job
from lesion_tasks import stages
from lesion_tasks.cluster import Cluster

_ATTEMPTS = 4


def in_order(job: Job, cluster: Cluster) -> dict[str, Any]:
    """Damage that is found on the way is withdrawn from the store, and so planned again."""
    stages.announce(job, cluster)
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            stages.extract(job, cluster, job.first_pass, "Extract")
            if job.trains:
                _learn(job, cluster)
            break
        except MissingResults:
            if attempt == _ATTEMPTS:
                raise
    if job.request.goal == "schedule":
        from lesion_core.pipeline.unlabelled import current_model_pass

        stages.extract(
            job, cluster, lambda: current_model_pass(job), "Extract for the current model"
        )
        stages.predict(job)
    return stages.publish_results(job)


def _learn(job: Job, cluster: Cluster) -> None:
    study = stages.split(job)
    if study.edge_lessons():
        stages.learn_networks(job, cluster, study.edge_lessons)
        stages.extract(job, cluster, job.first_pass, "Extract with the learned edges")
    if study.network_lessons():
        stages.learn_networks(job, cluster, study.network_lessons)
        stages.extract(job, cluster, job.first_pass, "Extract with the learned networks")
    if study.second_pass().items:
        stages.extract(job, cluster, study.second_pass, "Extract for the systems")
    if not study.is_trained():
        stages.reduce(study, cluster)
        stages.train(study, cluster)
    stages.promote(study)


def run_flow(job: Job, cluster: Cluster) -> dict[str, Any]:
    # Prefect stores a flow's parameters, so the job is not one of them.
    @flow(name=f"lesionflow-{job.request.goal}", persist_result=False)
    def lesionflow(workspace: str, recipe: str) -> dict[str, Any]:
        with stages.logs_to_prefect():
            return in_order(job, cluster)

    return lesionflow(job.workspace.url, job.recipe.name)
