"""The report's charts, as SVG and PDF."""

import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lesion_core.evaluation.results import Curve, Estimate
from lesion_core.report.summary import Compared, FeatureMap, Report

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#444444", "#b8a900")
_STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "lesionflow",
    "text.parse_math": False,  # a class may have dollars in its name
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_MOST_CLASSES = 30
_UNDATED: Any = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}


def charts(report: Report | Compared) -> dict[str, bytes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        drawn = dict(_drawn(report))
        return {f"{name}.{kind}": _saved(drawn[name], kind) for name in drawn for kind in _UNDATED}


def _drawn(report: Report | Compared) -> Iterator[tuple[str, Axes]]:
    curves, colours = report.chosen.curves, _colours(report.classes)
    if len(report.classes) <= _MOST_CLASSES:
        yield "confusion", _confusion(np.array(report.chosen.test.confusion), report.classes)
    yield "roc", _lines(curves.roc, colours, "1 - specificity", "Sensitivity", diagonal=True)
    yield "precision-recall", _lines(curves.precision_recall, colours, "Recall", "Precision")
    calibration = _lines({}, {}, "Stated probability", "Share correct", diagonal=True)
    calibration.plot(*curves.calibration, "o-", color=_COLOURS[1])
    yield "calibration", calibration
    if 1 < len(report.systems) <= _MOST_CLASSES:
        yield "systems", _systems({s.name: s.test.balanced_accuracy for s in report.systems})
    if not isinstance(report, Report):
        return
    yield "map", _map(report.map, colours)
    if steps := report.systems[0].steps:
        roc = {step.name: list(step.roc.values())[-1] for step in steps if step.roc}
        yield "roc-steps", _lines(roc, _colours(roc), "1 - specificity", "Sensitivity", True)


def _colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, itertools.cycle(_COLOURS)))


def _axes(left: float = 0.14, bottom: float = 0.13) -> Axes:
    return Figure(figsize=(4.4, 3.9)).add_axes((left, bottom, 0.97 - left, 0.97 - bottom))


def _legend(axes: Axes, handles: list[Any], names: list[str], gap: float, **options: Any) -> None:
    """Below the axes, where it covers nothing."""
    if 0 < len(names) <= _MOST_CLASSES:
        columns = 4 if max(map(len, names)) < 9 else 2
        place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -gap), "ncols": columns}
        axes.legend(handles, [_short(name) for name in names], **place, **options)


def _short(name: str, most: int = 22) -> str:
    name = "".join(filter(str.isprintable, name))
    return name if len(name) <= most else f"{name[: most - 1]}…"


def _lines(
    curves: dict[str, Curve], colours: dict[str, str], across: str, up: str, diagonal: bool = False
) -> Axes:
    axes = _axes()
    if diagonal:
        axes.plot([0, 1], [0, 1], ":", color="#999999", linewidth=1)
    lines = [
        axes.plot(*curve, color=colours[name], linewidth=1.4)[0] for name, curve in curves.items()
    ]
    axes.set(xlabel=across, ylabel=up, xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    _legend(axes, lines, list(curves), 0.14)
    return axes


def _confusion(counts: np.ndarray, classes: list[str]) -> Axes:
    names = [_short(name) for name in classes]
    room = 0.1 + 0.014 * max(map(len, names))
    axes = _axes(room, room)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    edges = np.arange(len(names) + 1) - 0.5
    axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.55 else "black"
        style: Any = {"ha": "center", "va": "center", "fontsize": min(9, 80 / len(names))}
        axes.text(column, row, str(counts[row, column]), color=colour, **style)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="True")
    axes.invert_yaxis()
    return axes


def _map(images: FeatureMap, colours: dict[str, str]) -> Axes:
    axes = _axes(0.02, 0.16)
    places, labels = np.array(images.points), np.array(images.labels)
    dots = [
        axes.plot(*places[labels == name].T, ".", color=colour, markersize=4, alpha=0.8)[0]
        for name, colour in colours.items()
    ]
    axes.set_axis_off()
    _legend(axes, dots, list(colours), 0, markerscale=2)
    return axes


def _systems(scores: dict[str, Estimate]) -> Axes:
    axes, places = _axes(0.35), -np.arange(len(scores))
    value, low, high = np.array([(s.value, s.low, s.high) for s in scores.values()]).T
    axes.errorbar(value, places, xerr=(value - low, high - value), fmt="o", color=_COLOURS[1])
    axes.set_yticks(places, [_short(name, 40) for name in scores])
    axes.set(xlabel="Balanced accuracy", ylim=(0.5 - len(scores), 0.5))
    return axes


def _saved(axes: Any, kind: str) -> bytes:
    file = io.BytesIO()
    axes.figure.savefig(file, format=kind, metadata=_UNDATED[kind], bbox_inches="tight")
    return file.getvalue()
