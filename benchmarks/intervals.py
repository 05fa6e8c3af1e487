"""How often each kind of interval holds the truth, on simulated predictions.

python benchmarks/intervals.py [REPEATS]
"""

import sys
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lesion_core.evaluation.comparisons import compare
from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.metrics import measure
from lesion_core.evaluation.results import Estimate, Metrics
from lesion_core.learning.maths import balanced_accuracy, softmax

# The lesions of each class, how far apart the classes are, and how overconfident the scores.
CASES = {
    "8 classes, 1,500 lesions": ([130, 1080, 65, 30, 145, 15, 20, 15], 2.3, 1.0),
    "8 classes, 200 lesions": ([35, 50, 25, 20, 25, 15, 15, 15], 2.3, 1.3),
    "2 classes, 300 lesions": ([60, 240], 1.6, 1.5),
    "a class of ten, hard": ([10, 100, 40], 1.2, 1.0),
    "a class of ten, easy": ([10, 100, 40], 2.8, 1.0),
}
_RATES = ("sensitivity", "specificity", "precision", "f1", "auc")


def simulate(
    sizes: list[int], apart: float, sharpness: float, random: np.random.Generator
) -> tuple:
    """One to three images of each lesion, which share most of their noise; and three systems."""
    lesions = np.repeat(np.arange(len(sizes)), sizes)
    groups = np.repeat(
        np.arange(len(lesions)), random.choice([1, 2, 3], len(lesions), p=[0.74, 0.19, 0.07])
    )
    truth, shape = lesions[groups], (len(groups), len(sizes))
    noise = 0.85 * random.standard_normal((len(lesions), len(sizes)))[
        groups
    ] + 0.527 * random.standard_normal(shape)
    scores = apart * np.eye(len(sizes))[truth] + noise
    systems = {
        str(n): (scores + blur * random.standard_normal(shape)).argmax(1)
        for n, blur in enumerate((0, 0.4, 0.7))
    }
    return truth, systems, softmax(sharpness * (apart * scores + np.log(sizes))), groups


def figures(metrics: Metrics) -> Iterator[tuple[str, Estimate]]:
    for name in ("balanced_accuracy", "accuracy", *_RATES[1:], "calibration_error"):
        yield name, getattr(metrics, name)
    for name in _RATES:
        yield f"first class's {name}", getattr(metrics.classes["0"], name)


def coverage(case: str, repeats: int) -> dict[str, float]:
    (sizes, *settings), random = CASES[case], np.random.default_rng(0)
    classes, held = list(map(str, range(len(sizes)))), defaultdict(list)
    truth, systems, chances, groups = simulate(
        [n * 600_000 // sum(sizes) for n in sizes], *settings, random
    )
    true = dict(
        figures(measure(truth, systems["0"], chances, classes, ClusterBootstrap(groups % 8)))
    )
    accuracy = {name: balanced_accuracy(truth, called) for name, called in systems.items()}
    for _ in range(repeats):
        truth, systems, chances, groups = simulate(
            sizes
            if sizes[0] == 10
            else random.multinomial(sum(sizes), np.divide(sizes, sum(sizes))).clip(1),
            *settings,
            random,
        )
        draws = ClusterBootstrap(groups)
        for name, found in figures(measure(truth, systems["0"], chances, classes, draws)):
            held[name].append(found.low <= true[name].value <= found.high)
        for name, count in (("one difference", 2), ("three differences at once", 3)):
            pairs = compare(truth, dict(list(systems.items())[:count]), draws)
            held[name].append(
                all(
                    c.interval[0] <= accuracy[c.first] - accuracy[c.second] <= c.interval[1]
                    for c in pairs
                )
            )
    return {name: float(np.mean(values)) for name, values in held.items()}


if __name__ == "__main__":
    found = [coverage(case, int(sys.argv[1]) if sys.argv[1:] else 1000) for case in CASES]
    print(f"| Interval | {' | '.join(CASES)} |\n|---|{'---|' * len(CASES)}")
    for name in found[0]:
        print(f"| {name} | {' | '.join(f'{100 * column[name]:.1f}' for column in found)} |")
