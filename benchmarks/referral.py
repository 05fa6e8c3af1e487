"""Whether the referral threshold keeps its promise, over many splits of one workspace.

python benchmarks/referral.py WORKSPACE [SEEDS]

The workspace needs labels, with age, sex and site. Give a copy: it gains a model for each seed.
"""

import json
import sys
from pathlib import Path

import numpy as np
from distributed import Client

import lesionflow

if __name__ == "__main__":
    rows = []
    with Client(threads_per_worker=1, dashboard_address=None) as client:
        for seed in range(int(sys.argv[2]) if sys.argv[2:] else 20):
            result = lesionflow.train(
                workspace=sys.argv[1], settings={"split.seed": seed}, scheduler=client
            )
            chosen = json.loads(Path(result["metrics"]).read_text())["chosen"]
            rows.append(
                [
                    chosen[given]["refer"][rate]["value"]
                    for given in ("test", "with_details")
                    for rate in ("sensitivity", "specificity")
                ]
            )
            print(seed, np.round(rows[-1], 3), flush=True)
    print("Sensitivity and specificity from the image alone, then with age, sex and site:")
    print(
        "mean",
        np.mean(rows, 0).round(3),
        "standard error",
        (np.std(rows, 0, ddof=1) / len(rows) ** 0.5).round(3),
        "lowest",
        np.min(rows, 0).round(3),
    )
