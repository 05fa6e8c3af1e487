"""The commands that use a model or a workspace's features."""

from collections.abc import Iterator
from typing import Annotated, Literal

from typer import Option

from lesion_cli import options as o
from lesion_cli import printing
from lesion_core.errors import LesionError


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
    as_json: o.Json = False,
) -> None:
    """Classify images with a saved model."""
    from lesion_core.store.folder import absolute, write_file
    from lesion_core.use import prediction
    from lesion_tasks.progress import progress

    location, url = o.model_location(workspace, model), absolute(output)
    if url in map(absolute, [*images, *(metadata or ())]):
        raise LesionError(f"{output} is also an input, and would be overwritten.")
    with progress("Predict") as update:
        predictions = prediction.predict(images, location, metadata or (), update)
    write_file(url, predictions.csv(isic=layout == "isic"))
    result = {
        "images": len(predictions.files),
        "output": url,
        "model": predictions.model.id,
        "unfamiliar": int(predictions.unfamiliar.sum()),
        "seen": int(predictions.seen.sum()),
        "failed": [failure._asdict() for failure in predictions.failed],
    }
    if report:
        from lesion_core.report.explanations import explanation_page

        with progress("Explain") as update:
            page = explanation_page(predictions, prediction.open_model(location)[1], update)
        result["report"] = page_url = url.removesuffix(".csv") + ".html"
        write_file(page_url, page)

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} predictions are in {output}.".format(**result)
        if result["unfamiliar"] or result["seen"]:
            yield "Flagged: {unfamiliar:,} unlike the training data, {seen:,} seen.".format(
                **result
            )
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
    as_json: o.Json = False,
) -> None:
    """Write each image's mask. A workspace lends its settings and its learned edges."""
    from lesion_core.recipes.loading import Changes
    from lesion_core.use.segmentation import segment_images
    from lesion_tasks.progress import progress

    changes = Changes(recipe, settings=o.settings_of(settings))
    with progress("Segment") as update:
        result = segment_images(
            images, output, workspace, roi=roi, changes=changes, progress=update
        )

    def lines(result: printing.Result) -> Iterator[str]:
        yield "{images:,} masks are in {output}.".format(**result)
        if doubtful := result["doubtful"]:
            yield f"Doubtful, so the whole field, {len(doubtful):,}:"
            yield from printing.some(["  {image}: {reason}".format(**own) for own in doubtful])
        yield from printing.failures(result)

    printing.show(result, as_json, lines)


def export(workspace: o.Workspace, output: o.Output, as_json: o.Json = False) -> None:
    """Write the features with their ids, labels and split, as .parquet or .zarr."""
    from lesion_core.store.folder import absolute
    from lesion_core.use.export import Features

    features = Features(workspace)
    features.export(output)
    result = {"images": len(features.rows), "features": features.names, "output": absolute(output)}
    printing.show(result, as_json, lambda r: iter(["{images:,} rows are in {output}.".format(**r)]))
