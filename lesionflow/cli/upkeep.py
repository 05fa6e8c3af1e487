"""The commands that look after a workspace."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Exit, Option

from lesionflow.cli import options as o
from lesionflow.cli import printing
from lesionflow.cli.printing import Result


def status(workspace: o.Workspace, as_json: o.Json = False) -> None:
    """Show counts, failures, models and size."""
    from lesion_core.pipeline.upkeep import status

    printing.show(status.status(workspace), as_json, printing.status)


def verify(workspace: o.Workspace, as_json: o.Json = False) -> None:
    """Check every stored byte, and mark what is damaged for the next run."""
    from lesion_core.pipeline.upkeep import verify

    def lines(result: Result) -> Iterator[str]:
        yield "Everything is intact." if result["ok"] else "Damaged:"
        yield from printing.some(["  {path}: {remedy}".format(**row) for row in result["damaged"]])

    printing.show(result := verify.verify(workspace), as_json, lines)
    raise Exit(0 if result["ok"] else 1)


def gc(workspace: o.Workspace, as_json: o.Json = False) -> None:
    """Merge small parts, and remove what nothing refers to."""
    from lesion_core.pipeline.upkeep.gc import collect_garbage

    def lines(result: Result) -> Iterator[str]:
        text = (
            "Rewrote {merged_parts:,} parts; removed {removed_rows:,} rows, {removed_files:,} files"
        )
        yield f"{text.format(**result)} and {printing.size(result['freed_bytes'])}."
        if result["flow_running"]:
            yield "A flow is running, so parts were only merged."

    printing.show(collect_garbage(workspace), as_json, lines)


def forget(
    targets: Annotated[
        list[str],
        Argument(
            metavar="SOURCE|ID...", help="An image's id or path, a source, a table, or DataFrame."
        ),
    ],
    workspace: o.Workspace,
    undo: Annotated[bool, Option("--undo", help="Let these image files in again.")] = False,
    as_json: o.Json = False,
) -> None:
    """Remove a source or a withdrawn image, with its features, masks and pictures."""
    from lesion_core.pipeline.upkeep import forget

    def lines(result: Result) -> Iterator[str]:
        if undo:
            yield f"{result['readmitted']:,} images will be taken up by the next run."
            return
        yield from (f"Dropped {url}." for url in result["dropped"])
        yield f"{result['forgotten']:,} images are forgotten."
        if result["copies"]:
            yield "These are copies of those that you named, and are among them:"
            yield from printing.some([f"  {url}" for url in result["copies"]])
        if result["split_kept"]:
            yield (
                "Images keep the side of the split that they have had, also from a table's `split` "
                "column. To draw a new split, run with `--set split.seed=N`."
            )
        if result["models"]:
            yield f"These models trained on them, and are kept: {', '.join(result['models'])}."
        if result["relearn"]:
            yield "A pinned network learned from them: `lesion run --relearn` replaces it."

    printing.show((forget.readmit if undo else forget.forget)(workspace, targets), as_json, lines)


def separate(
    first: Annotated[str, Argument(metavar="IMAGE", help="An image's id or path.")],
    second: Annotated[str, Argument(metavar="IMAGE", help="The image that it was joined to.")],
    workspace: o.Workspace,
    undo: Annotated[bool, Option("--undo", help="Let their pictures join them again.")] = False,
    as_json: o.Json = False,
) -> None:
    """Say that two images which were joined by their pictures show different lesions."""
    from lesion_core.pipeline.upkeep.separate import separate

    def lines(result: Result) -> Iterator[str]:
        if undo:
            yield "Their pictures can join them again."
        else:
            yield "They are two groups from the next run on. Each keeps the side that it is on."

    printing.show(separate(workspace, first, second, undo=undo), as_json, lines)


def restore(
    workspace: o.Workspace,
    model: Annotated[str | None, Argument(help="By default, the one before the current.")] = None,
    as_json: o.Json = False,
) -> None:
    """Make another of the workspace's models the current one."""
    from lesion_core.store.history import History
    from lesion_core.store.workspace import Workspace

    result = {"current_model": History(Workspace(workspace)).restore(model)}
    printing.show(result, as_json, lambda r: iter([f"The current model is {r['current_model']}."]))
