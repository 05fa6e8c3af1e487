"""A read-only view of a workspace: its images, tables, recipe and specs at one moment."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

from lesion_core.catalog import frames
from lesion_core.catalog.collection import Collection
from lesion_core.catalog.listing import Failure, File
from lesion_core.encoders.weights import resolve
from lesion_core.errors import LesionError
from lesion_core.extraction.specs import EDGE_BACKBONE, Specs
from lesion_core.extraction.tables import read_set_aside
from lesion_core.recipes.encoder_names import SMALL_CNN
from lesion_core.recipes.loading import Changes, parse_recipe
from lesion_core.recipes.schema import Recipe
from lesion_core.store.locations import Location, absolute
from lesion_core.store.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

    from lesion_core.catalog.join import Catalog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    workspace: Workspace
    collection: Collection
    recipe: Recipe
    specs: Specs
    set_aside: Mapping[str, str]  # the reason for each content that cannot be used
    catalog: "Callable[[], Catalog]"  # reading the tables takes time, so it waits until needed

    @classmethod
    def read(cls, workspace: Workspace) -> "Snapshot":
        """With the images that the workspace already knows."""
        collection = Collection(workspace)
        collection.update_known()
        collection.read_tables()
        return cls.of(collection, Changes())

    @classmethod
    def of(
        cls,
        collection: Collection,
        changes: Changes,
        label_tables: Sequence[Location] = (),
        accepted_labels: Callable[[Recipe], set[str] | None] = lambda _: None,
    ) -> "Snapshot":
        """`label_tables` must hold labels. `accepted_labels` limits folders' classes."""
        workspace, setup = collection.workspace, collection.setup
        setup.recipe = changes.apply(setup.recipe)
        recipe, paths = parse_recipe(setup.recipe), [workspace.weights.url]
        names = [features.encoder for features in recipe.features.values()]
        for name in sorted(set(names + [EDGE_BACKBONE] * bool(setup.masks)) - {SMALL_CNN}):
            setup.weights[name] = resolve(name, setup.weights.get(name), paths)
        specs = Specs(workspace, recipe, setup.weights, bool(setup.masks))
        catalog = cache(lambda: _join(collection, label_tables, accepted_labels(recipe)))
        return cls(workspace, collection, recipe, specs, read_set_aside(workspace), catalog)

    @cached_property
    def files(self) -> list[File]:
        """The files that have not been set aside."""
        return [
            file for file in self.collection.listing.files if file.content not in self.set_aside
        ]

    @cached_property
    def failed(self) -> list[Failure]:
        listing = self.collection.listing
        aside = (file for file in listing.files if file.content in self.set_aside)
        return listing.failed + [Failure(file.url, self.set_aside[file.content]) for file in aside]

    def usable(self, images: "pd.DataFrame") -> "pd.DataFrame":
        """The rows of the catalog that have not been set aside."""
        return images[~images["content"].isin(list(self.set_aside))]

    def files_of(self, rows: "pd.DataFrame") -> list[File]:
        """A file for each content, in the order of storage, so that each part is read once."""
        wanted = set(rows["content"])
        return list({file.content: file for file in self.files if file.content in wanted}.values())


def _join(
    collection: Collection, label_tables: Sequence[Location], accepted: set[str] | None
) -> "Catalog":
    from lesion_core.catalog.join import join, parse_tables

    tables = parse_tables(collection.tables)
    names = list(frames.named(given := collection.setup.frames))
    tables |= zip(names, frames.overruled(given, [tables[name] for name in names]), strict=True)
    for url in map(absolute, label_tables):
        if "label" not in tables[url].has:
            raise LesionError(
                f"{url} has no labels. Give it a column `label`, or a 0/1 column for each class."
            )
    if companions := [url for url in tables if url not in collection.tables]:
        log.info("Lesion ids come from %s.", ", ".join(companions))
        collection.read_tables(companions)
    catalog = join(collection.listing.files, tables, accepted)
    for note in catalog.notes[:10]:
        log.warning("%s", note)
    return catalog
