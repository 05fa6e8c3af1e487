"""Print a table of `docs/papers.md` from a run with --paper-protocol.

python benchmarks/papers.py WORKSPACE/reports/MODEL/metrics.json
"""

import json
import sys
from pathlib import Path
from typing import Any

COLUMNS = {"balanced_accuracy": "Balanced accuracy", "accuracy": "Accuracy", "auc": "AUC"}


def table(metrics: dict[str, Any]) -> None:
    honest = {system["name"]: system for system in metrics["systems"]}
    columns = dict(COLUMNS)
    if metrics["systems"][0]["steps"] or metrics["paper_protocol"][0]["steps"]:
        columns = {"balanced_accuracy": "Balanced accuracy", "step1": "Step 1", "step2": "Step 2"}
    kinds = ("published", "paper's protocol", "leak-free")
    header = [f"{title}, {kinds[0]} | {kinds[1]} | {kinds[2]}" for title in columns.values()]
    print(f"| System | {' | '.join(header)} |\n|---|{'---|' * 3 * len(columns)}")
    for leaky in metrics["paper_protocol"]:
        cells = []
        for key in columns:
            published = leaky["published"].get(key)
            theirs, ours = (figure(own, key) for own in (leaky, honest[leaky["name"]]))
            text = f"{ours['value']:.3f}"
            if key == "balanced_accuracy":
                text = f"**{text}** ({ours['low']:.2f}\N{EN DASH}{ours['high']:.2f})"
            cells += [
                f"{published:.3f}" if published else "\N{EN DASH}",
                f"{theirs['value']:.3f}",
                text,
            ]
        print(f"| {leaky['name']} | {' | '.join(cells)} |")
    print(f"\n{metrics['headline']} Chosen: {metrics['chosen']['name']}.", *metrics["notes"])


def figure(system: dict[str, Any], key: str) -> dict[str, float]:
    if key.startswith("step"):
        return system["steps"][int(key[-1]) - 1]["accuracy"]
    return system["test"][key]


if __name__ == "__main__":
    table(json.loads(Path(sys.argv[1]).read_text()))
