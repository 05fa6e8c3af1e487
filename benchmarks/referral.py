"""Whether the referral threshold keeps its promise, over many splits of one workspace.

python benchmarks/referral.py WORKSPACE [SEEDS]

The workspace needs features, and labels with age, sex and site. It gains cached fits, but no model.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from lesion_core.evaluation.assessment import assess, ranked
from lesion_core.learning.reductions import share, unshare
from lesion_core.learning.systems import score_system, shared_reductions
from lesion_core.machine.limits import cores
from lesion_core.pipeline.plan import make_plan
from lesion_core.pipeline.request import Request
from lesion_core.store.workspace import Workspace


def rates(workspace: str, seed: int) -> list[float]:
    """As `lesion train` fits and chooses, without saving the model or writing its report."""
    study = make_plan(
        Workspace(workspace), Request.of("train", settings={"split.seed": seed})
    ).study
    whole = study.experiment(study.dataset)
    for part in (parts := [whole, *whole.inner]):
        for alike in shared_reductions(part):
            share(alike, part.rows)
    chosen = ranked(
        assess(whole, {s.title: [score_system(part, s) for part in parts] for s in whole.systems})
    )[0]
    ill = np.isin(study.dataset.targets(study.dataset.part("test")), chosen.rule.referred)
    found = [
        rate
        for answer in chosen.answers
        for rate in (answer.refer[ill].mean(), 1 - answer.refer[~ill].mean())
    ]
    print(seed, np.round(found, 3), flush=True)
    return found


if __name__ == "__main__":
    with ProcessPoolExecutor(cores()) as pool:
        rows = list(
            pool.map(partial(rates, sys.argv[1]), range(int(sys.argv[2]) if sys.argv[2:] else 20))
        )
    unshare(Workspace(sys.argv[1]))
    print("Sensitivity and specificity from the image alone, then with age, sex and site:")
    print(
        "mean",
        np.mean(rows, 0).round(3),
        "standard error",
        (np.std(rows, 0, ddof=1) / len(rows) ** 0.5).round(3),
        "lowest",
        np.min(rows, 0).round(3),
    )
