"""The commands that use a model or a workspace's features."""

from collections.abc import Iterator
from typing import Annotated, Literal

from typer import Option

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
    report: Annotated[bool, Option("--report", help="Explain them in a page beside it.")] = False,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Classify images with a saved model."""
    from lesion_core.use.prediction_files import predict_to_file
    from lesion_tasks.progress import progress

    result = predict_to_file(
        images,
        o.model_location(workspace, model),
        output,
        metadata or (),
        isic=layout == "isic",
        report=report,
        overwrite=overwrite,
        progress=progress,
    )

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} predictions are in {output}.".format(**result)
        if result["referred_classes"]:
            yield f"{result['referred']:,} are referred."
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
    as_json: o.Json = False,
) -> None:
    """Score a saved model on outside images, leaving out those that it has seen."""
    from lesion_core.use import evaluation
    from lesion_tasks.progress import progress

    tables, location = [*(labels or ()), *(metadata or ())], o.model_location(workspace, model)
    with progress("Evaluate") as update:
        result = evaluation.evaluate(images, tables, location, update)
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
    """Write each image's mask. A workspace lends its settings and its learned edges."""
    from lesion_core.recipes.loading import Changes
    from lesion_core.use.segmentation import segment
    from lesion_tasks.progress import progress

    changes = Changes(recipe, settings=o.settings_of(settings))
    with progress("Segment") as update:
        result = segment(
            images,
            output,
            workspace,
            roi=roi,
            changes=changes,
            overwrite=overwrite,
            progress=update,
        )

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} masks are in {output}.".format(**result)
        if doubtful := result["doubtful"]:
            yield f"Doubtful, so the whole field, {len(doubtful):,}:"
            yield from printing.some(["  {image}: {reason}".format(**own) for own in doubtful])
        yield from printing.failures(result)

    printing.show(result, as_json, lines)


def export(
    workspace: o.Workspace,
    output: o.Output,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write the features with their ids, labels and split, as .parquet or .zarr."""
    from lesion_core.store.locations import absolute
    from lesion_core.use.export import Features

    features = Features(workspace)
    features.export(output, overwrite=overwrite)
    result = {"images": len(features.rows), "features": features.names, "output": absolute(output)}
    printing.show(result, as_json, lambda r: iter(["{images:,} rows are in {output}.".format(**r)]))
