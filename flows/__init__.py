"""Prefect flows, and the functions that run them from Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import lesion_core  # noqa: F401  (turns the libraries' usage reports off)

if TYPE_CHECKING:
    from distributed import Client

    from lesion_core.catalog.frames import Tables
    from lesion_core.pipeline.request import Goal
    from lesion_core.store.locations import Location
    from lesion_core.use.export import Features

    Locations = Location | Iterable[Location]

__all__ = ["crossval", "dask_array", "extract", "run", "train"]


def run(
    images: Locations = (),
    *,
    workspace: Location,
    labels: Tables = (),
    metadata: Tables = (),
    masks: Locations = (),
    recipe: Location | None = None,
    encoders: Iterable[str] = (),
    swap: Mapping[str, str] | None = None,
    precision: str | None = None,
    settings: Mapping[str, Any] | None = None,
    classifier: Any = None,
    paper_protocol: bool | None = None,
    refit: bool | None = None,
    slices: Iterable[str] = (),
    relearn: bool = False,
    workers: int | None = None,
    scheduler: str | Client | None = None,
    cluster: Location | None = None,
    dry_run: bool = False,
    goal: Goal = "run",
) -> dict[str, Any]:
    """Extract the features of new images, train, and write a report, as `lesion run` does.

    The workspace remembers the images, tables, masks and recipe, so later calls need only what is
    new. Inside a Prefect flow, this runs as a subflow.

    Parameters
    ----------
    images
        Folders, zips, files or `s3://` URLs: one, or a list.
    workspace
        The folder or `s3://` URL that keeps the features, models and reports.
    labels, metadata
        CSV files or pandas DataFrames: one, or a list. Metadata has lesion ids, age, sex and site.
        A DataFrame's cells take the place of earlier DataFrames' for the same images.
    masks
        Folders of experts' masks, to train the edge network on.
    recipe
        The name of a built-in recipe, or a TOML file.
    encoders
        Encoders to use in place of the recipe's.
    swap
        Single encoders to replace, as `{old: new}`.
    precision
        `"float32"`, `"bfloat16"` or `"int8"`.
    settings
        Changes to the recipe, such as `{"split.seed": 1}`.
    classifier
        An unfitted scikit-learn classifier, to use in place of the recipe's systems.
    paper_protocol
        Also run the recipe's paper protocol, which leaks, as a comparison.
    refit
        After evaluating, train the chosen system again on all labelled lesions.
    slices
        Columns of the tables to give figures by.
    relearn
        Train the pinned networks again.
    workers
        The number of local workers. By default there is one for each core.
    scheduler
        A running Dask cluster: its address, or your own `Client`, which is left open.
    cluster
        A TOML file that describes a SLURM, Kubernetes or TLS cluster.
    dry_run
        Only say what would be computed.
    goal
        `"extract"` and `"train"` stand for those functions; `"schedule"` is an unattended run.

    Returns
    -------
    dict
        What `--json` prints: `images`, `computed`, `reused`, `failed`, `classes`, `headline`,
        `systems`, and the paths `model`, `report` and `metrics`, among others.

    Examples
    --------
    >>> result = lesionflow.run("images", labels="labels.csv", workspace="study")
    >>> print(result["headline"])
    """
    return _update(**locals())


def _update(workspace: Location, dry_run: bool = False, **options: Any) -> dict[str, Any]:
    from lesion_core.pipeline.request import Request
    from lesion_flows import update
    from lesion_tasks.compute import Compute

    where = (options.pop(name, None) for name in ("workers", "scheduler", "cluster"))
    compute = Compute.of(*where)
    request = Request.of(**options)
    return (
        update.dry_run(workspace, request)
        if dry_run
        else dict(update.update(workspace, request, compute))
    )


def extract(images: Locations = (), *, workspace: Location, **options: Any) -> dict[str, Any]:
    """Extract the features of new images without training, as `lesion extract` does.

    Parameters
    ----------
    images, workspace, **options
        As for `run`.

    Returns
    -------
    dict
        `images`, `computed`, `reused`, `failed`, `skipped` and `seconds`.

    Examples
    --------
    >>> lesionflow.extract("images", workspace="study")["computed"]
    """
    return run(images, workspace=workspace, goal="extract", **options)


def train(*, workspace: Location, **options: Any) -> dict[str, Any]:
    """Train from stored features without looking for new images, as `lesion train` does.

    Parameters
    ----------
    workspace, **options
        As for `run`.

    Returns
    -------
    dict
        As for `run`.

    Examples
    --------
    >>> lesionflow.train(workspace="study", settings={"split.seed": 1})["headline"]
    """
    return run(workspace=workspace, goal="train", **options)


def crossval(
    images: Locations = (),
    *,
    workspace: Location,
    folds: int | None = None,
    by: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Cross-validate and compare the recipe's systems, as `lesion crossval` does.

    No model is made, and the workspace keeps its recipe. Several `encoders` are compared with each
    other, and with all of them fused.

    Parameters
    ----------
    folds
        The number of folds; five by default. They are stratified, and never divide a group.
    by
        In place of `folds`: a column of the tables, each of whose values is held out in turn.
    images, workspace, **options
        As for `run`. Without `images`, it does not look for new ones.

    Returns
    -------
    dict
        What `--json` prints: `headline`, `systems`, `comparisons`, `folds`, and the paths `report`
        and `predictions`, among others.

    Examples
    --------
    >>> lesionflow.crossval(workspace="study", by="source")["systems"]
    """
    return _update(workspace, images=images, goal="crossval", folds=folds, by=by, **options)


def dask_array(features: Features, name: str | None = None) -> Any:
    """Stored features as a lazy Dask array, in the order of `features.rows`.

    Parameters
    ----------
    features
        From `load_features`.
    name
        One set of features. By default all sets stand side by side.

    Returns
    -------
    dask.array.Array

    Examples
    --------
    >>> lesionflow.dask_array(lesionflow.load_features("study")).mean(0).compute()
    """
    import dask
    import dask.array

    width = features.width(name)
    return dask.array.concatenate(
        [
            dask.array.from_delayed(dask.delayed(read)(), (rows, width), "float32")
            for rows, read in features.blocks(name)
        ]
    )
