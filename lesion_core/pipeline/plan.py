"""The plan of a run: a pure function of the catalog, the recipe and the store."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lesion_core.encoders.loading import require_precision
from lesion_core.extraction.plan import ExtractionPlan
from lesion_core.pipeline.outcome import Outcome, last_outcome, write_summary
from lesion_core.pipeline.request import Request, check_labels, take_snapshot
from lesion_core.pipeline.upkeep.migrate import migrate
from lesion_core.store.workspace import Workspace
from lesion_core.use.snapshot import Snapshot

if TYPE_CHECKING:  # a run with nothing to do must not wait for pandas and SciPy
    from lesion_core.learning.referral import ClassSummary
    from lesion_core.pipeline.study import Study
    from lesion_core.use.grouping import Pictures


@dataclass(frozen=True)
class Plan:
    """Each part is worked out once, when it is first asked for."""

    request: Request
    snapshot: Snapshot
    last: Outcome | None  # of the last run, if nothing has changed since

    @cached_property
    def extraction(self) -> ExtractionPlan:
        return plan_extraction(self.snapshot)

    @cached_property
    def trains(self) -> bool:
        """A schedule may start before there are any labels."""
        if self.request.goal == "schedule":
            return bool((self.snapshot.catalog().images["label"] != "").any())
        return self.request.goal != "extract"

    @cached_property
    def classes(self) -> "ClassSummary":
        from lesion_core.learning.dataset import class_summary

        images = self.snapshot.usable(self.snapshot.catalog().images)
        return class_summary(images["label"], self.snapshot.recipe)

    @cached_property
    def pictures(self) -> "Pictures":
        from lesion_core.use.grouping import Pictures

        return Pictures(self.snapshot)

    @cached_property
    def study(self) -> "Study":
        """Final only if no image awaits extraction or the search, since pictures join groups."""
        from lesion_core.pipeline.study import Study

        return Study.of(self.pictures, self.request.folding)

    def pending(self) -> list[str]:
        """In words, the work that follows extraction, as far as it can be known yet."""
        if self.extraction.items:
            return ["train, if labelled images are among these"]
        if due := self.pictures.due:
            return [
                f"group: {len(due):,} pictures to compare",
                "train, if no model has these groups",
            ]
        return self.study.pending(self.request.relearn)

    @cached_property
    def has_work(self) -> bool:
        """Whether anything is left for a server and a cluster to do."""
        if self.extraction.items or self.request.goal == "extract" or self.last:
            return bool(self.extraction.items)
        return self.request.goal == "schedule" or bool(self.pending())


def plan_extraction(snapshot: Snapshot) -> ExtractionPlan:
    """What every image needs, whatever its label."""
    return ExtractionPlan(snapshot.workspace, snapshot.specs.extraction(), snapshot.files)


def make_plan(workspace: Workspace, request: Request) -> Plan:
    """Check the request, and plan it. Nothing is written."""
    snapshot = take_snapshot(workspace, request)
    fresh = request.relearn or request.goal in ("extract", "crossval")
    plan = Plan(request, snapshot, None if fresh else last_outcome(snapshot, request.goal))
    if request.goal == "schedule" or "precision" in request.changes.settings:
        require_precision(snapshot.recipe.precision)
    if not plan.last and plan.trains:
        check_labels(snapshot, not request.folding)
    if request.folding and request.folding.by:
        snapshot.catalog().column(request.folding.by)
    return plan


def begin(workspace: Workspace, request: Request) -> Plan:
    """Plan the request, and have the workspace remember it. The caller holds the lock."""
    plan = make_plan(workspace, request)
    migrate(workspace, plan.snapshot.collection.listing.files)
    plan.snapshot.collection.save()
    if not request.folding:
        write_summary(plan.snapshot, finished=False)
    return plan
