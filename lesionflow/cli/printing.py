"""Results for people, or as one JSON object."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from lesion_core.report.words import classes_in_words, comparison_in_words, groups_in_words

Result = dict[str, Any]
_MOST_LINES = 10
_RESULTS = {
    "facts": "sizes and fingerprints",
    "sketches": "sketches",
    "outlines": "lesion outlines",
}


def show(result: Result, as_json: bool, lines: Callable[[Result], Iterator[str]]) -> None:
    if as_json:
        print(json.dumps(result, indent=1))
        return
    for line in lines(result):  # a file's name must not steer the terminal
        print("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in line))


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def some(lines: Sequence[str]) -> Iterator[str]:
    yield from lines[:_MOST_LINES]
    if len(lines) > _MOST_LINES:
        yield f"  ... and {len(lines) - _MOST_LINES:,} more: --json lists them."


def failures(result: Result) -> Iterator[str]:
    if skipped := result.get("skipped"):
        yield "Skipped: " + ", ".join(f"{kind} {count:,}" for kind, count in skipped.items()) + "."
    if failed := result["failed"]:
        yield f"Set aside, {len(failed):,}:"
        yield from some([f"  {failure['path']}: {failure['reason']}" for failure in failed])


def estimate(row: Result) -> str:
    return "-" if row["value"] is None else "{value:.3f} ({low:.2f} to {high:.2f})".format(**row)


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def run(result: Result) -> Iterator[str]:
    if result.get("dry_run"):
        yield "{images:,} images: {to_compute:,} would be computed, {reused:,} reused.".format(
            **result
        )
        yield from (f"  {count:,}: {reason}" for reason, count in result["reasons"].items())
        yield from (
            f"  {_RESULTS.get(name, f'features of {name}')}: {count:,} to compute"
            for name, count in result["results"].items()
        )
        yield from (f"Then: {step}" for step in result["then"])
        yield f"It would take roughly {result['estimate']}."
    else:
        yield "{images:,} images: {computed:,} computed, {reused:,} reused.".format(**result)
    yield from failures(result)
    if "classes" in result:
        yield from classes_in_words(cast(Any, result))
    if "systems" not in result:
        return
    yield groups_in_words(result["groups"])
    leaky = any("paper_protocol_with_leaks" in system for system in result["systems"])
    folded = "folds" in result
    last = "In each fold" if folded else "With the paper's leaks" * leaky
    rows = [["System" if folded else "System (the chosen one first)", "Balanced accuracy", last]]
    for system in result["systems"]:
        low, high = system["interval"]
        honest = estimate({"value": system["balanced_accuracy"], "low": low, "high": high})
        others = [system["paper_protocol_with_leaks"]] if leaky else system.get("folds", [])
        rows.append([system["name"], honest, " ".join(f"{value:.3f}" for value in others)])
    yield ""
    yield from table(rows)
    yield ""
    if folded:
        yield from some(list(map(comparison_in_words, result["comparisons"])))
    yield result["headline"]
    yield from some([f"Note: {note}" for note in result["notes"]])
    if not folded:
        yield f"Model:  {result['model']}"
    if not folded and not result["model"].endswith(result["current_model"]):
        yield f"        The current model is {result['current_model']}: see `lesion restore`."
    yield f"Report: {result['report']}"


def evaluation(result: Result) -> Iterator[str]:
    yield result["headline"]
    rows = [["Class", "Images", "Sensitivity", "Specificity", "AUC"]]
    for name, row in result["test"]["classes"].items():
        estimates = (estimate(row[key]) for key in ("sensitivity", "specificity", "auc"))
        rows.append([name, f"{row['images']:,}", *estimates])
    yield from table(rows)
    for kind in sorted(result["slices"].keys() - {"sex", "site", "age"}):
        for name, row in result["slices"][kind].items():
            figure = f"{estimate(row['balanced_accuracy'])} over {row['classes']} classes"
            figure = "too small to judge" if row["too_small"] else figure
            yield f"{kind.capitalize()} {name}: {figure}."
    yield from map(comparison_in_words, result["comparisons"])
    if informed := result["with_details"]:
        yield f"With age, sex and site: {estimate(informed['balanced_accuracy'])}."
    if refer := result["test"].get("refer"):
        sensitivity, specificity = estimate(refer["sensitivity"]), estimate(refer["specificity"])
        yield f"Referral: sensitivity {sensitivity}, specificity {specificity}."
    if result["unfamiliar"]:
        yield f"{result['unfamiliar']:,} images are unlike the training data."
    if result["poor_quality"]:
        yield f"{result['poor_quality']:,} images are too blurred or small to judge."
    yield from some([f"Note: {note}" for note in result["notes"]])
    yield from failures(result)
    yield from [f"Report: {result['report']}"] if "report" in result else []


def status(result: Result) -> Iterator[str]:
    yield f"{result['workspace']}: recipe {result['recipe']}, {size(result['bytes'])}."
    yield from some([f"  source {url}" for url in result["sources"]])
    yield from some([f"  table  {url}" for url in result["tables"]])
    if (last := result["last_run"])["time"]:
        state = "finished" if last["finished"] else "is running, or was interrupted"
        yield f"{result['images']:,} images. The last run ({last['time']}) {state}."
    yield from (f"  {name}: {count:,} rows stored" for name, count in result["features"].items())
    yield from failures(result)
    if result["models"]:
        yield "Models, oldest first:"
    yield from table(
        [
            [
                row["model"],
                "current" if row["model"] == result["current_model"] else "",
                row["system"],
                estimate(row["balanced_accuracy"]),
                f"{row['action']} {row['time'][:16]} {row['reason']}",
            ]
            for row in result["models"]
        ]
    )
