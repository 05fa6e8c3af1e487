"""What `lesion predict` writes: the table, and the page that explains it."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from lesion_core.store.folder import Folder
from lesion_core.store.guard import Claim, require_writable
from lesion_core.store.locations import Location, absolute
from lesion_core.use.outputs import claim_by_content, inputs_of, is_explanations, is_predictions
from lesion_core.use.prediction import Progress, find_images, open_model, predict_listed


def predict_to_file(
    images: Sequence[Location],
    model: Location,
    output: Location,
    metadata: Sequence[Location],
    *,
    isic: bool,
    report: bool,
    overwrite: bool,
    progress: Callable[[str], AbstractContextManager[Progress]],
) -> dict[str, Any]:
    """Gives what `--json` prints. Both files are checked before any work is done."""
    url = absolute(output)
    page_url = url.removesuffix(".csv") + ".html"
    opened, workspace = open_model(model)
    files, failed = find_images(images)
    others = [*map(absolute, metadata), *(failure.path for failure in failed)]
    others += map(opened.folder.url_of, opened.own_files())
    inputs = inputs_of(files, workspace or opened.workspace, others, output=url)
    claims = {url: claim_by_content(is_predictions, inputs, overwrite)}
    claims |= {page_url: claim_by_content(is_explanations, inputs, overwrite)} if report else {}
    for own, claim in claims.items():
        require_writable(own, claim)
    with progress("Predict") as update:
        predictions = predict_listed(opened, workspace, files, failed, metadata, update)
    _write(url, predictions.csv(isic), claims[url])
    columns = predictions.columns()
    result = {
        "images": len(predictions.files),
        "output": url,
        "model": opened.id,
        "referred_classes": opened.card["referred_classes"],
        "referred": int(sum(columns.get("refer", ()))),
        **{flag: int(columns[flag].sum()) for flag in ("unfamiliar", "seen", "poor_quality")},
        "failed": [failure._asdict() for failure in predictions.failed],
    }
    if report:
        from lesion_core.report.explanations import explanation_page

        with progress("Explain") as update:
            _write(page_url, explanation_page(predictions, workspace, update), claims[page_url])
        result["report"] = page_url
    return result


def _write(url: str, data: bytes, claim: Claim) -> None:
    parent, name = posixpath.split(url)
    Folder(parent, claim).write(name, data)
