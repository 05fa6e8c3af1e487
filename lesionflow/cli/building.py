"""The commands that bring a workspace up to date."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lesionflow
from lesionflow.cli import options as o
from lesionflow.cli import printing


def _keywords(parameters: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters as the keywords of the Python function."""
    given = {k: v for k, v in parameters.items() if v is not None and k != "as_json"}
    return given | {
        "settings": o.settings_of(given.get("settings")),
        "swap": o.pairs("--swap", given.get("swap")),
    }


def _call(function: str, parameters: dict[str, Any]) -> None:
    result = getattr(lesionflow, function)(**_keywords(parameters))
    printing.show(result, parameters["as_json"], printing.run)


def run(
    workspace: o.Workspace,
    images: o.MoreImages = None,
    labels: o.Labels = None,
    metadata: o.Metadata = None,
    masks: o.Masks = None,
    recipe: o.Recipe = None,
    encoders: o.Encoders = None,
    swap: o.Swaps = None,
    precision: o.Precision = None,
    settings: o.Settings = None,
    paper_protocol: o.Paper = None,
    refit: o.Refit = None,
    slices: o.Slices = None,
    relearn: o.Relearn = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Extract what is new, train, and write a report."""
    _call("run", locals())


def extract(
    workspace: o.Workspace,
    images: o.MoreImages = None,
    recipe: o.Recipe = None,
    encoders: o.Encoders = None,
    swap: o.Swaps = None,
    precision: o.Precision = None,
    settings: o.Settings = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Extract features only."""
    _call("extract", locals())


def train(
    workspace: o.Workspace,
    labels: o.Labels = None,
    metadata: o.Metadata = None,
    recipe: o.Recipe = None,
    encoders: o.Encoders = None,
    swap: o.Swaps = None,
    settings: o.Settings = None,
    paper_protocol: o.Paper = None,
    refit: o.Refit = None,
    slices: o.Slices = None,
    relearn: o.Relearn = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Train from stored features, without looking for new images."""
    _call("train", locals())


def crossval(
    workspace: o.Workspace,
    images: o.MoreImages = None,
    folds: Annotated[int | None, Option(metavar="N", help="Five by default.")] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="A fold for each of its values.")
    ] = None,
    labels: o.Labels = None,
    metadata: o.Metadata = None,
    recipe: o.Recipe = None,
    encoders: o.Encoders = None,
    swap: o.Swaps = None,
    precision: o.Precision = None,
    settings: o.Settings = None,
    slices: o.Slices = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Cross-validate and compare systems or encoders. The workspace keeps its own recipe."""
    _call("crossval", locals())


def demo(workers: o.Workers = None, as_json: o.Json = False) -> None:
    """Run the whole pipeline on synthetic lesions, under ./lesion-demo."""
    from lesion_core.use.demo import write_synthetic_lesions

    images, labels = write_synthetic_lesions(folder := Path("lesion-demo"))
    given = {"images": images, "labels": labels, "workspace": folder / "workspace"}
    _call("run", given | {"recipe": "demo", "workers": workers, "as_json": as_json})


def serve(
    workspace: o.Workspace,
    images: o.MoreImages = None,
    cron: Annotated[str | None, Option(metavar="EXPR", help='Such as "0 2 * * *".')] = None,
    every: Annotated[str | None, Option(metavar="TIME", help="Such as 30s, 15m, 2h or 1d.")] = None,
    timezone: Annotated[str | None, Option(help="For --cron; by default this machine's.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="For the UI; 4200 if free.")] = None,
    labels: o.Labels = None,
    metadata: o.Metadata = None,
    masks: o.Masks = None,
    recipe: o.Recipe = None,
    encoders: o.Encoders = None,
    swap: o.Swaps = None,
    precision: o.Precision = None,
    settings: o.Settings = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
) -> None:
    """Keep a workspace up to date on a schedule, until stopped."""
    keywords = _keywords(locals())
    from lesion_flows import serving

    schedule = serving.Schedule(
        *(keywords.pop(name, None) for name in ("cron", "every", "timezone"))
    )
    serving.serve(schedule=schedule, **keywords)
