"""Prefect flows, and the functions that run them from Python."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import lesion_core  # noqa: F401  (turns the libraries' usage reports off)

if TYPE_CHECKING:
    from lesion_core.job import Goal
    from lesion_core.store.locations import Location
    from lesion_core.use.export import Features

    Locations = Location | Iterable[Location]

__all__ = ["dask_array", "extract", "run", "train"]


def run(
    images: "Locations" = (),
    *,
    workspace: "Location",
    labels: "Locations" = (),
    metadata: "Locations" = (),
    masks: "Locations" = (),
    recipe: "Location | None" = None,
    encoders: Iterable[str] = (),
    swap: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
    classifier: Any = None,
    relearn: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    cluster: "Location | None" = None,
    dry_run: bool = False,
    goal: "Goal" = "run",
) -> dict[str, Any]:
    """`lesion run`, giving what its `--json` prints.

    `settings` are those of `--set`. `classifier` is an unfitted scikit-learn classifier, to use in
    place of the recipe's systems.
    """
    import os

    from lesion_core.job import Request
    from lesion_core.recipes.loading import Changes, system_for
    from lesion_core.store.locations import several
    from lesion_flows import update
    from lesion_tasks.compute import Compute

    settings = dict(settings or {})
    if classifier is not None:
        settings["systems"] = [system_for(classifier)]
    names = [encoders] if isinstance(encoders, str) else list(encoders)
    changes = Changes(os.fspath(recipe) if recipe else None, names, swap or {}, settings)
    named = several(images), several(labels), several(metadata), several(masks)
    request = Request(goal, *named, changes, relearn)
    compute = Compute.of(workers, scheduler, cluster)
    if dry_run:
        return update.dry_run(workspace, request)
    return update.update(workspace, request, compute)


def extract(images: "Locations" = (), **options: Any) -> dict[str, Any]:
    """`lesion extract`: features only. The options are those of `run`."""
    return run(images, goal="extract", **options)


def train(**options: Any) -> dict[str, Any]:
    """`lesion train`: from stored features. The options are those of `run`."""
    return run(goal="train", **options)


def dask_array(features: "Features", name: str | None = None) -> Any:
    """One set of features, or all, as a lazy array in the order of `features.rows`."""
    import dask
    import dask.array

    width = features.width(name)
    return dask.array.concatenate(
        [
            dask.array.from_delayed(dask.delayed(read)(), (rows, width), "float32")
            for rows, read in features.blocks(name)
        ]
    )
