"""Sentences that both the terminal and the report use."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lesion_core.learning.referral import ClassSummary

_MOST_CLASSES = 30


def classes_in_words(summary: "ClassSummary") -> list[str]:
    counts = _listed([f"{name} {count:,}" for name, count in summary["classes"].items()])
    unlabelled = f" {summary['unlabelled']:,} images have none." if summary["unlabelled"] else ""
    referral = referral_in_words(list(summary["classes"]), summary["referred_classes"])
    return [f"Classes: {counts}.{unlabelled}", referral]


def referral_in_words(classes: list[str], referred: list[str]) -> str:
    if benign := [name for name in classes if name not in referred]:
        return f"Referred: {_listed(referred) or 'none'}. Taken as benign: {_listed(benign)}."
    return (
        "No class is known to be benign, so every image is referred. The recipe's `refer.benign` "
        "can name those that are."
    )


def _listed(items: list[str]) -> str:
    more = len(items) - _MOST_CLASSES
    return ", ".join(items[:_MOST_CLASSES]) + (f" and {more:,} more" if more > 0 else "")


def groups_in_words(groups: dict[str, int]) -> str:
    return (
        "Of {all:,} groups, {ids:,} come from ids alone, {copies:,} are joined by copies and "
        "{likeness:,} by likeness, and {nothing:,} are one image without an id."
    ).format(all=sum(groups.values()), **groups)


def comparison_in_words(comparison: Mapping[str, Any]) -> str:
    first, second, (low, high) = comparison["first"], comparison["second"], comparison["interval"]
    figures = f"{comparison['difference']:+.3f} ({low:+.3f} to {high:+.3f})"
    if comparison["within_noise"]:
        return f"{first} against {second}: {figures}, which is within noise."
    return f"{first} against {second}: {figures}, so {first if low > 0 else second} is better."
