"""Accuracy on HAM10000. Choices are made by cross-validation, without a fifth of the lesions.

python benchmarks/accuracy.py fifth METADATA.csv > fifth.csv   the split, for --metadata
python benchmarks/accuracy.py ingredients WORKSPACE            of the default recipe
python benchmarks/accuracy.py compare WORKSPACE...             each set, in several precisions
python benchmarks/accuracy.py unknown WORKSPACE                leave each class out in turn
"""

import hashlib
import sys
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from lesion_core.evaluation.comparisons import compare as paired
from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.metrics import measure
from lesion_core.learning import balance
from lesion_core.learning.classifiers import fit_classifier
from lesion_core.learning.maths import softmax
from lesion_core.learning.novelty import fit_novelty
from lesion_core.learning.reducers import fit_reducer
from lesion_core.recipes.schema import Classifiers, Reduce, System
from lesion_core.use.export import Features

PCA = Reduce(method="pca", size=512, whiten=0.4)


def fifth(metadata: str) -> None:
    print("image,split")
    rows = pd.read_csv(metadata, index_col="image").dropna(subset="lesion_id")
    twice = rows["lesion_id"]["ISIC_0025226"]  # ISIC_0030074, of another lesion id, is its picture
    for row in rows.itertuples():
        held_out = int(hashlib.sha256(row.lesion_id.encode()).hexdigest(), 16) % 5 == 0
        print(f"{row.Index},{'test' if held_out and row.lesion_id != twice else 'train'}")


class Folds:
    """Five folds by lesion, in each of which everything is fitted anew."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.classes, self.truth = np.unique(rows["label"], return_inverse=True)
        self.rows = rows.assign(target=self.truth, content=rows["image"])
        splitter = StratifiedGroupKFold(5, shuffle=True, random_state=0)
        self.folds = list(splitter.split(rows, self.truth, rows["group"]))
        self.draws = ClusterBootstrap(rows["group"])

    def reduced(self, values: np.ndarray) -> list[np.ndarray]:
        return [fit_reducer(values[fit], PCA).transform(values) for fit, _ in self.folds]

    def scores(self, sets: list[list[np.ndarray]], classifier: str = "logistic") -> np.ndarray:
        out = np.zeros((len(self.truth), len(self.classes)))
        for (fit, held), *parts in zip(self.folds, *sets, strict=True):
            values = np.hstack(parts) / np.float32(len(parts) ** 0.5)
            train = values[fit], self.truth[fit], balance.weights(self.rows.iloc[fit])
            system = System(classifier=classifier)
            fitted = fit_classifier(system, Classifiers(), train, train[:2], len(self.classes))
            out[held] = fitted.log_probabilities(values[held])
        return out

    def show(self, name: str, scores: np.ndarray, adjustment: float = 0) -> None:
        scores = scores - adjustment * np.log(np.bincount(self.truth))
        found = measure(
            self.truth, scores.argmax(1), softmax(scores), list(self.classes), self.draws
        )
        text = "{value:.3f} ({low:.3f}\N{EN DASH}{high:.3f})".format(
            **dict(found.balanced_accuracy)
        )
        print(f"| {name} | {text} | {found.auc.value:.4f} |", flush=True)


def ingredients(workspace: str) -> None:
    features = Features(workspace)
    used = features.rows["split"].isin(["train", "validation"]).to_numpy()
    folds, whole = Folds(features.rows[used]), features.numpy("convnext-tiny")[used]
    folds.show(
        "ConvNeXt-T's last layer, logistic regression",
        folds.scores([folds.reduced(whole[:, -768:])]),
    )
    sets = [folds.reduced(whole)]
    folds.show("+ every block's mean and spread", folds.scores(sets))
    sets.append(folds.reduced(features.numpy("dinov2-small")[used]))
    folds.show("+ DINOv2-S on the lesion", logistic := folds.scores(sets))
    folds.show("+ the logit adjustment for rare classes", logistic, 0.4)
    folds.show("+ kernel ridge, averaged", (logistic + folds.scores(sets, "kernel")) / 2, 0.4)


def compare(*workspaces: str) -> None:
    """On all images, since nothing is chosen. Changes are from the first workspace, paired."""
    every = list(map(Features, workspaces))
    folds = Folds(every[0].rows)
    for name in every[0].names:
        decisions = []
        for workspace, features in zip(workspaces, every, strict=True):
            assert features.rows["image"].equals(folds.rows["image"])
            scores = folds.scores([folds.reduced(features.numpy(name))])
            folds.show(f"{name} in {workspace}", scores)
            decisions.append(scores.argmax(1))
            (change,) = paired(
                folds.truth, {"new": decisions[-1], "first": decisions[0]}, folds.draws
            )
            print(
                "  {:+.2f} points ({:+.2f} to {:+.2f})".format(
                    *100 * np.array([change.difference, *change.interval])
                )
            )


def unknown(workspace: str) -> None:
    features = Features(workspace)
    rows, values = features.rows, features.numpy(features.names[0])
    for name in sorted(set(rows["label"])):
        other, test = (rows["label"] != name).to_numpy(), (rows["split"] == "test").to_numpy()
        fit, validation = (
            np.flatnonzero(other & (rows["split"] == role))[:4000]
            for role in ("train", "validation")
        )
        novelty = fit_novelty(values[fit], values[validation])
        scores = novelty.score(values[test])
        flagged = [(scores[own] >= 0.5).mean() for own in (~other[test], other[test])]
        area = roc_auc_score(~other[test], scores)
        print(f"| {name} | {area:.2f} | {flagged[0]:.1%} | {flagged[1]:.1%} |")


if __name__ == "__main__":
    parts: dict[str, Any] = {own.__name__: own for own in (fifth, ingredients, compare, unknown)}
    parts[sys.argv[1]](*sys.argv[2:])
