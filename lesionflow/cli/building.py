"""The commands that bring a workspace up to date."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lesionflow.cli import options as o
from lesionflow.cli import printing

_SHORTCUTS = {"precision": "precision", "paper": "paper_compare", "refit": "refit"}


def _flow_options(given: dict[str, Any]) -> dict[str, Any]:
    """A command's parameters as those of `lesion_flows.run`."""
    own = {name: value for name, value in given.items() if value is not None and name != "as_json"}
    shortcuts = {key: own.pop(name, None) for name, key in _SHORTCUTS.items()}
    settings = o.settings_of(own.get("settings"), **shortcuts)
    return own | {"settings": settings, "swap": o.pairs("--swap", own.get("swap"))}


def _update(goal: str, given: dict[str, Any]) -> None:
    import lesion_flows

    options = _flow_options(given | {"goal": goal})
    printing.show(lesion_flows.run(**options), given["as_json"], printing.run)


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
    paper: o.Paper = None,
    refit: o.Refit = None,
    relearn: o.Relearn = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Extract what is new, train, and write a report."""
    _update("run", locals())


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
    _update("extract", locals())


def train(
    workspace: o.Workspace,
    labels: o.Labels = None,
    metadata: o.Metadata = None,
    recipe: o.Recipe = None,
    encoders: o.Encoders = None,
    swap: o.Swaps = None,
    settings: o.Settings = None,
    paper: o.Paper = None,
    refit: o.Refit = None,
    relearn: o.Relearn = False,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Train from stored features, without looking for new images."""
    _update("train", locals())


def demo(workers: o.Workers = None, as_json: o.Json = False) -> None:
    """Run the whole pipeline on synthetic lesions, under ./lesion-demo."""
    from lesion_core.use.demo import write_synthetic_lesions

    images, labels = write_synthetic_lesions(folder := Path("lesion-demo"))
    given = {"images": images, "labels": labels, "workspace": folder / "workspace"}
    _update("run", given | {"recipe": "demo", "workers": workers, "as_json": as_json})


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
    from lesion_core.job import Request
    from lesion_core.recipes.loading import Changes
    from lesion_flows import serving

    chosen = o.settings_of(settings, precision=precision)
    changes = Changes(recipe, encoders or (), o.pairs("--swap", swap), chosen)
    request = Request("schedule", images or (), labels or (), metadata or (), masks or (), changes)
    schedule = serving.Schedule(cron, every, timezone)
    serving.serve(workspace, request, schedule, port, workers, scheduler, cluster)
