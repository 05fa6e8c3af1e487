"""The commands for getting started."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from lesionflow.cli import options as o
from lesionflow.cli import printing
from lesionflow.cli.printing import Result


def recipes(
    name: Annotated[str | None, Argument(help="Print this one, to copy and edit.")] = None,
    as_json: o.Json = False,
) -> None:
    """List the built-in recipes, or print one."""
    from lesion_core.recipes.loading import BUILT_IN, parse_recipe, read_recipe

    if name:
        values = parse_recipe(read_recipe(name)).model_dump(mode="json")
        text = BUILT_IN.get(name, Path(name)).read_text("utf-8-sig")
        printing.show(values, as_json, lambda _: iter(text.splitlines()))
        return
    found = [
        {"name": recipe, "description": read_recipe(recipe)["description"]} for recipe in BUILT_IN
    ]
    rows = [list(recipe.values()) for recipe in found]
    printing.show({"recipes": found}, as_json, lambda _: printing.table(rows))


def download(
    name: Annotated[Literal["isic2019", "isic2017"], Argument(help="The training set.")],
    folder: Annotated[Path, Argument(help="Where to put its files.")],
    base_url: Annotated[str | None, Option(metavar="URL", help="A mirror of the files.")] = None,
    as_json: o.Json = False,
) -> None:
    """Download an ISIC training set, and print the command that runs it."""
    from lesion_core.catalog import download
    from lesion_tasks.progress import progress

    dataset = download.DATASETS[name]
    print(f"{dataset.title}\nLicence: {dataset.licence}\nCredit: {dataset.credit}", file=sys.stderr)
    with progress("Download, bytes of this file") as update:
        command = download.download(
            name,
            folder,
            base_url=base_url or download.OFFICIAL,
            progress=lambda _file, done, total: update(done, total or done + 1),
        )
    result = {"licence": dataset.licence, "credit": dataset.credit, "command": shlex.join(command)}
    printing.show(result, as_json, lambda r: iter(["Next:", f"  {r['command']}"]))


def doctor(
    workspace: o.MaybeWorkspace = None,
    recipe: o.Recipe = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    cluster: o.ClusterFile = None,
    as_json: o.Json = False,
) -> None:
    """Check the server, cluster, storage, weights and devices."""
    from lesion_tasks.compute import Compute
    from lesion_tasks.doctor import examine

    def lines(result: Result) -> Iterator[str]:
        rows = [["ok" if c["ok"] else "FAULT", c["name"], c["detail"]] for c in result["checks"]]
        return printing.table(rows)

    result = examine(workspace, recipe, Compute.of(workers, scheduler, cluster))
    printing.show(result, as_json, lines)
    raise Exit(0 if result["ok"] else 1)
