"""One request against one workspace: what there is, and what is still to do."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from lesion_core import __version__
from lesion_core.catalog.collection import Collection
from lesion_core.catalog.listing import Failure, File
from lesion_core.catalog.sources import scan
from lesion_core.encoders.weights import resolve
from lesion_core.errors import LesionError
from lesion_core.extraction.passes import ExtractionPlan
from lesion_core.extraction.shard import ShardResult
from lesion_core.extraction.specs import EDGE_BACKBONE, Specs
from lesion_core.extraction.tables import read_set_aside
from lesion_core.pipeline.upkeep.migrate import migrate
from lesion_core.recipes.encoder_names import SMALL_CNN
from lesion_core.recipes.loading import Changes, parse_recipe
from lesion_core.store.history import History, now
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.locations import Location, absolute, exists
from lesion_core.store.weights import Weights
from lesion_core.store.workspace import Workspace

if TYPE_CHECKING:
    from lesion_core.catalog.join import Catalog
    from lesion_core.pipeline.study import Study

log = logging.getLogger(__name__)
Goal = Literal["extract", "train", "run", "schedule"]


@dataclass(frozen=True)
class Request:
    goal: Goal = "run"
    images: Sequence[Location] = ()
    labels: Sequence[Location] = ()
    metadata: Sequence[Location] = ()
    masks: Sequence[Location] = ()
    changes: Changes = field(default_factory=Changes)
    relearn: bool = False


class Job:
    """Making one checks the request and changes nothing. `begin` has it remembered."""

    def __init__(self, workspace: Workspace, request: Request) -> None:
        self.workspace, self.request = workspace, request
        self.collection = Collection(workspace)
        setup = self.collection.setup
        setup.recipe = request.changes.apply(setup.recipe)
        self.recipe = parse_recipe(setup.recipe)
        if request.goal == "train":
            self.collection.update_known()
        else:
            self.collection.update(request.images)
        self.collection.add_masks(request.masks)
        self.listing = self.collection.listing
        self.tables: dict[str, bytes] = {}
        if request.goal != "extract":
            self.tables = self.collection.read_tables([*request.labels, *request.metadata])
        self.specs = Specs(workspace, self.recipe, self._weights(), bool(setup.masks))
        self.set_aside = read_set_aside(workspace)
        self.computed: set[str] = set()
        self.relearned: set[str] = set()
        self.seconds: dict[str, float] = defaultdict(float)
        self.worker_seconds: Counter[str] = Counter()
        self.outcome: dict[str, Any] = {}

    def _weights(self) -> dict[str, Weights]:
        pins = self.collection.setup.weights
        names = [features.encoder for features in self.recipe.features.values()]
        names += [EDGE_BACKBONE] if self.collection.setup.masks else []
        search_paths = [self.workspace.weights.url]
        pins |= {
            name: resolve(name, pins.get(name), search_paths) for name in names if name != SMALL_CNN
        }
        return {name: pins[name] for name in names if name in pins}

    @property
    def files(self) -> list[File]:
        """Those that have not been set aside."""
        return [file for file in self.listing.files if file.content not in self.set_aside]

    @property
    def failed(self) -> list[Failure]:
        aside = (file for file in self.listing.files if file.content in self.set_aside)
        return self.listing.failed + [Failure(f.url, self.set_aside[f.content]) for f in aside]

    @cached_property
    def catalog(self) -> "Catalog":
        from lesion_core.catalog.join import join, parse_tables

        tables = parse_tables(self.tables)
        for url in map(absolute, self.request.labels):
            if "label" not in tables[url].has:
                raise LesionError(
                    f"{url} has no labels. Give it a column `label`, or a 0/1 column to a class."
                )
        if picked_up := [url for url in tables if url not in self.tables]:
            log.info("Lesion ids come from %s.", ", ".join(picked_up))
            self.tables = self.collection.read_tables(picked_up)
        unattended = self.request.goal == "schedule"
        catalog = join(self.listing.files, tables, self._accepted_labels() if unattended else None)
        for note in catalog.notes[:10]:
            log.warning("%s", note)
        return catalog

    def _accepted_labels(self) -> set[str]:
        """The labels that a person has let in: by the recipe, or by training on them."""
        from lesion_core.use.model import CARD, read_card

        history, labels = History(self.workspace), set(self.recipe.class_of)
        for name in filter(None, {history.current, history.newest}):
            if (folder := self.workspace.models / name).exists(CARD):
                labels.update(*read_card(folder)["labels"])
        return labels

    def classes(self) -> dict[str, Any]:
        """`classes`, `unlabelled` and `referred_classes`, of the images that are not set aside."""
        from lesion_core.learning.dataset import class_summary

        images = self.catalog.images
        usable = ~images["content"].isin(list(self.set_aside))
        return class_summary(images["label"][usable], self.recipe)

    @property
    def trains(self) -> bool:
        """A schedule may start before there are any labels."""
        if self.request.goal == "schedule":
            return bool((self.catalog.images["label"] != "").any())
        return self.request.goal != "extract"

    def first_pass(self) -> ExtractionPlan:
        """All that needs no labels."""
        return ExtractionPlan(self.workspace, self.specs.extraction(), self.files)

    def study(self) -> "Study":
        from lesion_core.pipeline.study import Study

        return Study(self)

    def check(self) -> None:
        """Refuse now what would otherwise fail after hours of extraction."""
        if self.request.goal == "schedule" or self.request.changes.settings.get("precision"):
            from lesion_core.encoders.loading import require_precision

            require_precision(self.recipe.precision)
        if self.request.goal != "extract" and not self._as_last_time() and self.trains:
            from lesion_core.pipeline.study import check_labels

            check_labels(self.catalog, self.recipe)

    def begin(self) -> None:
        self.check()
        migrate(self.workspace, self.listing.files)
        self.collection.save()
        self._summarise(finished=False)

    def is_done(self) -> bool:
        """Whether nothing is left for a server and a cluster to do."""
        if self.first_pass().items:
            return False
        if self.request.goal == "extract":
            return True
        if outcome := self._as_last_time():
            self.outcome = outcome
            return True
        if self.request.goal == "schedule" or (study := self.study()).pending():
            return False
        self.outcome = study.conclude()
        return True

    def require_sources(self, work: ExtractionPlan) -> None:
        """`train` does without a source that is away, unless it has to read it after all."""
        for url in {item.file.source for item in work.items}:
            if self.request.goal == "train" and (not exists(url) or scan(url).is_empty):
                raise LesionError(
                    f"The source {url} is missing or empty, and this recipe needs it."
                )

    def record(self, receipt: ShardResult) -> None:
        self.computed.update(receipt.computed)
        self.set_aside |= receipt.set_aside
        self.worker_seconds.update(receipt.seconds)

    def finish(self) -> dict[str, Any]:
        """The result, as `--json` prints it."""
        failed, files = self.failed, self.files
        if not files:
            example = f" {failed[0].path}: {failed[0].reason}." if failed else ""
            raise LesionError(f"None of the {len(failed)} images can be used.{example}")
        last = self.workspace.state("last")
        record = {"inputs": self._inputs(), "outcome": self.outcome} if self.outcome else None
        if record and last.latest() != record:
            last.replace_json(record)
        listed = self._summarise(finished=True)
        computed = len(self.computed - self.set_aside.keys())
        counts = {"images": len(files) + len(failed), "computed": computed}
        counts["reused"] = len(files) - computed
        seconds = {"stages": dict(self.seconds), "workers": dict(self.worker_seconds)}
        details = {"failed": listed, "skipped": dict(self.listing.skipped), "seconds": seconds}
        return counts | details | self.outcome

    def _summarise(self, finished: bool) -> list[dict[str, str]]:
        """Leave what `lesion status` shows, so that it need not work it out."""
        failed = [failure._asdict() for failure in self.failed]
        summary = {
            "time": now(),
            "finished": finished,
            "recipe": self.recipe.name,
            "images": len(self.files) + len(failed),
            "failed": failed,
            "skipped": self.listing.skipped,
            "features": self.specs.columns(),
        }
        document = self.workspace.state("summary")
        document.versions()
        document.replace_json(summary)
        return failed

    def _inputs(self) -> str:
        files = checksum("\n".join(f"{file.url} {file.content}" for file in self.files).encode())
        tables = [checksum(data) for data in self.tables.values()]
        state = self.workspace.url, len(History(self.workspace).events)
        how = self.recipe, self.specs.feature_keys(), self.specs.learns_edges
        return key_of(__version__, files, tables, how, state, self.request.goal == "schedule")

    def _as_last_time(self) -> dict[str, Any] | None:
        """The last outcome, if nothing has changed: this spares reading tables and splitting."""
        last = self.workspace.state("last").latest()
        if self.request.relearn or not last or last["inputs"] != self._inputs():
            return None
        named = (last["outcome"].get(name) for name in ("report", "model", "predictions"))
        fs = self.workspace.fs
        return last["outcome"] if all(map(fs.exists, filter(None, named))) else None
