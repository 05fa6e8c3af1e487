"""The commands that use a model or a workspace's features."""

from collections.abc import Iterator
from typing import Annotated, Literal

from typer import Option

import lesionflow
from lesionflow.cli import options as o
from lesionflow.cli import printing


def predict(
    images: o.Images,
    output: o.Output,
    workspace: o.MaybeWorkspace = None,
    model: o.Model = None,
    metadata: o.Metadata = None,
    layout: Annotated[
        Literal["table", "isic"], Option("--format", help="isic: the challenge's file.")
    ] = "table",
    report: Annotated[
        bool, Option("--report", help="Also write a page that explains them.")
    ] = False,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Classify images with a saved model."""
    from lesion_tasks.progress import progress

    if report:
        from lesion_core.report.explanations import explanation_page, page_beside

        page_beside(output, overwrite)  # refuse it before any work is done
    with progress("Predict") as update:
        found = lesionflow.predict(
            images,
            model,
            metadata or (),
            workspace=workspace,
            output=output,
            format=layout,
            overwrite=overwrite,
            progress=update,
        )
    result = found.summary() | {"output": _absolute(output)}
    if report:
        with progress("Explain") as update:
            page = page_beside(output, overwrite, found.inputs)
            page.write(explanation_page(found, update))
        result["report"] = page.url

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} predictions are in {output}.".format(**result)
        if result["referred_classes"]:
            yield f"{result['referred']:,} are referred."
        yield from result["notes"]
        if result["unfamiliar"] or result["seen"] or result["poor_quality"]:
            yield (
                "Flagged: {unfamiliar:,} unlike the training data, {poor_quality:,} too blurred or "
                "small to judge, {seen:,} seen."
            ).format(**result)
        yield from printing.failures(result)
        yield from [f"Report: {result['report']}"] if report else []

    printing.show(result, as_json, lines)


def evaluate(
    images: o.Images,
    labels: o.Labels = None,
    metadata: o.Metadata = None,
    workspace: o.MaybeWorkspace = None,
    model: o.Model = None,
    against: Annotated[
        list[str] | None, Option(metavar="DIR", help="Another model or workspace to compare with.")
    ] = None,
    mapping: Annotated[
        list[str] | None, Option("--map", metavar="FROM=TO", help="The class that a label means.")
    ] = None,
    slices: o.Slices = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="DIR", help="Write the full report there.")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Score a saved model on outside images, leaving out those that it has seen."""
    from lesion_tasks.progress import progress

    with progress("Evaluate") as update:
        result = lesionflow.evaluate(
            images,
            labels or (),
            model,
            metadata=metadata or (),
            workspace=workspace,
            against=against or (),
            map=o.pairs("--map", mapping),
            slices=slices or (),
            output=output,
            overwrite=overwrite,
            progress=update,
        )
    printing.show(result, as_json, printing.evaluation)


def segment(
    images: o.Images,
    output: o.Output,
    workspace: o.MaybeWorkspace = None,
    roi: Annotated[bool, Option("--roi", help="Also write each lesion's region, in roi/.")] = False,
    recipe: o.Recipe = None,
    settings: o.Settings = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write each image's mask. With -w, use that workspace's settings and edge network."""
    from lesion_tasks.progress import progress

    with progress("Segment") as update:
        result = lesionflow.segment(
            images,
            output,
            workspace,
            roi=roi,
            recipe=recipe,
            settings=o.settings_of(settings),
            overwrite=overwrite,
            progress=update,
        )

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} masks are in {output}.".format(**result)
        if doubtful := result["doubtful"]:
            yield f"Doubtful, so the whole field, {len(doubtful):,}:"
            yield from printing.some(["  {image}: {reason}".format(**row) for row in doubtful])
        yield from printing.failures(result)

    printing.show(result, as_json, lines)


def export(
    workspace: o.Workspace,
    output: o.Output,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write the features with their ids, labels and split, as .parquet or .zarr."""
    features = lesionflow.load_features(workspace)
    features.export(output, overwrite=overwrite)
    result = {"images": len(features.rows), "features": features.names, "output": _absolute(output)}
    result["test_images_seen"] = features.test_images_seen()

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} rows are in {output}.".format(**result)
        if seen := result["test_images_seen"]:
            yield (
                f"The split is the workspace's present one. The current model has seen {seen:,} of "
                "its test images, so do not score that model on them."
            )

    printing.show(result, as_json, lines)


def _absolute(output: str) -> str:
    from lesion_core.store.locations import absolute

    return absolute(output)
