"""The tables of `docs/papers.md`, from runs with --paper-protocol.

python benchmarks/papers.py table METRICS.json       each system's published, leaky and leak-free figure
python benchmarks/papers.py fusion PREDICTIONS.csv   each fused system against each of its two parts
python benchmarks/papers.py steps TWO.csv ONE.csv    each system in two steps, against the same in one
"""

import json
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from lesion_core.evaluation.comparisons import compare
from lesion_core.evaluation.intervals import ClusterBootstrap


def cell(estimate: dict[str, Any]) -> str:
    return "{value:.3f} ({low:.2f}\N{EN DASH}{high:.2f})".format(**estimate)


def table(path: str) -> None:
    metrics = json.loads(Path(path).read_text())
    honest = {system["name"]: system["test"] for system in metrics["systems"]}
    print("| System | Published | Paper's protocol | Leak-free |\n|---|---|---|---|")
    for leaky in metrics["paper_protocol"]:
        published = leaky["published"].get("balanced_accuracy")
        figures = (cell(own["balanced_accuracy"]) for own in (leaky["test"], honest[leaky["name"]]))
        print(
            "|",
            " | ".join(
                [leaky["name"], f"{published:.3f}" if published else "\N{EN DASH}", *figures]
            ),
            "|",
        )
    print(f"\n{metrics['headline']} Chosen: {metrics['chosen']['name']}.", *metrics["notes"])


def differences(rows: pd.DataFrame, pairs: list[tuple[str, str]]) -> None:
    called = rows.pivot(index=["image", "label", "group"], columns="system", values="prediction")
    assert called.notna().all(axis=None), "the runs must share their test images"
    truth, groups = (
        called.index.get_level_values(name).to_numpy(str) for name in ("label", "group")
    )
    print("| First | Second | Difference | Beyond noise |\n|---|---|---|---|")
    for found in compare(
        truth,
        {name: called[name].to_numpy(str) for name in called},
        ClusterBootstrap(groups),
        pairs,
    ):
        interval = "{:+.3f} to {:+.3f}".format(*found.interval)
        print(
            f"| {found.first} | {found.second} | {found.difference:+.3f} ({interval}) | {'no' if found.within_noise else 'yes'} |"
        )


def fusion(path: str) -> None:
    rows = pd.read_csv(path)
    fused = (name.split() for name in rows["system"].unique() if "+" in name)
    differences(
        rows,
        [
            (f"{sets} {kind}", f"{one} {kind}")
            for sets, kind in sorted(fused)
            for one in sets.split("+")
        ],
    )


def steps(two: str, one: str) -> None:
    tree, flat = pd.read_csv(two), pd.read_csv(one)
    names = sorted(set(tree["system"]) & set(flat["system"]))
    differences(
        pd.concat([tree, flat.assign(system=flat["system"] + " in one step")]),
        [(name, f"{name} in one step") for name in names],
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
