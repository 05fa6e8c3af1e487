"""The flow: the order of the stages, and the values that go from each to the next."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lesion_core.errors import MissingResults
from lesion_core.extraction.plan import ExtractionPlan
from lesion_core.pipeline.outcome import Outcome, RunResult, Tally
from lesion_core.pipeline.plan import Plan, plan_extraction
from lesion_core.store.history import History
from lesion_tasks import stages
from lesion_tasks.cluster import Cluster

if TYPE_CHECKING:
    from lesion_core.learning.networks.task import TrainingTask

_ATTEMPTS = 4


class Pipeline:
    """One run of a plan on a cluster."""

    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        self.plan, self.cluster, self.goal = plan, cluster, plan.request.goal
        self.snapshot, self.tally = plan.snapshot, Tally()
        self.trained: set[str] = set()  # the keys of this run's training tasks

    def run(self) -> RunResult:
        stages.announce(self.plan, self.cluster)
        extraction, outcome = self.plan.extraction, Outcome()
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._extract("Extract", extraction)
                outcome = self._learn() if self.plan.trains else Outcome()
                break
            except MissingResults:  # the damaged parts have been withdrawn, so plan again
                if not attempts_left:
                    raise
                extraction = plan_extraction(self.snapshot)
        if self.goal == "schedule" and History(self.snapshot.workspace).current:
            outcome |= self._predict()
        return stages.publish_results(self.snapshot, self.goal, outcome, self.tally)

    def _learn(self) -> Outcome:
        study = stages.split(
            self._timed("Group", stages.group, self.snapshot), self.plan.request.folding
        )
        relearn, cluster = self.plan.request.relearn, self.cluster
        self._train_networks("edges", study.edge_tasks(relearn))
        self._train_networks("networks", study.network_tasks(relearn))
        self._extract("Extract for the systems", study.extraction())
        if not study.is_trained():
            experiments = list(map(study.experiment, study.evaluated))
            self._timed("Reduce", stages.reduce, experiments, cluster)
            assessed = self._timed("Train", stages.train, experiments, cluster)
            if study.refit:
                self._timed(
                    "Refit", stages.refit, study.experiment(study.refit), assessed[0], cluster
                )
            stages.save(study, assessed, self.tally.seconds)
        return stages.promote(study, self.goal == "schedule")

    def _train_networks(self, kind: str, tasks: Sequence["TrainingTask"]) -> None:
        if tasks := [task for task in tasks if task.key not in self.trained]:
            self._timed("Learn networks", stages.train_networks, tasks, self.cluster)
            self.trained.update(task.key for task in tasks)
            self._extract(f"Extract with the learned {kind}", plan_extraction(self.snapshot))

    def _predict(self) -> Outcome:
        from lesion_core.pipeline.unlabelled import plan_unlabelled
        from lesion_core.use.model import Model

        model = Model(self.snapshot.workspace.url)
        self._extract("Extract for the current model", plan_unlabelled(self.snapshot, model))
        return stages.predict(self.snapshot, model)

    def _extract(self, title: str, extraction: ExtractionPlan) -> None:
        if extraction.items:
            set_aside = dict(self.snapshot.set_aside)
            for result in self._timed(title, stages.extract, extraction, self.cluster, title):
                self.tally.add(result)
                set_aside |= result.set_aside
            self.snapshot = replace(self.snapshot, set_aside=set_aside)

    def _timed(self, title: str, stage: Callable[..., Any], *arguments: Any) -> Any:
        start, seconds = time.perf_counter(), self.tally.stage_seconds
        result = stage(*arguments)
        seconds[title] = seconds.get(title, 0) + time.perf_counter() - start
        return result
