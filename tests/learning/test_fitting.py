import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from lesion_core.evaluation.intervals import ClusterBootstrap
from lesion_core.evaluation.metrics import measure
from lesion_core.learning import balance
from lesion_core.learning.calibration import Tuning, fit_rule
from lesion_core.learning.classifiers import fit_classifier
from lesion_core.learning.dataset import Dataset
from lesion_core.learning.decision import patient_details
from lesion_core.learning.fitted import class_scores
from lesion_core.learning.maths import balanced_accuracy, log_softmax, softmax
from lesion_core.learning.reducers import fit_reducer
from lesion_core.recipes.loading import parse_recipe, read_recipe
from lesion_core.recipes.schema import Balance, Classifiers, Reduce, System


def blobs(counts, seed, noise=20):
    """Overlapping classes in the first three columns, and noise in the rest."""
    targets = np.repeat(np.arange(len(counts)), counts)
    values = np.random.default_rng(seed).normal(size=(len(targets), 3 + noise))
    values[:, :3] += 2.2 * np.eye(3)[targets]
    return (values / 5).astype(np.float32), targets


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "name",
    [
        *Classifiers.model_fields,
        "sklearn.naive_bayes.GaussianNB",
        "sklearn.discriminant_analysis.LinearDiscriminantAnalysis",
        "sklearn.ensemble.RandomForestClassifier",
    ],
)
def test_every_classifier_finds_rare_classes_after_being_stored(name, classes):
    values, targets = blobs([1000, 40, 30][:classes], 0)
    rows = pd.DataFrame({"target": targets, "group": range(len(targets)), "content": "c"})
    test, truth = blobs([200] * classes, 1)
    system = System(classifier=name, options={"min_samples_leaf": 30} if "Forest" in name else {})
    train = values, targets, balance.weights(rows)
    fitted = fit_classifier(system, Classifiers(), train, blobs([50] * classes, 2), classes)
    assert (
        balanced_accuracy(
            truth, fitted.from_bytes(fitted.to_bytes()).log_probabilities(test).argmax(1)
        )
        > 0.74
    )


@pytest.mark.parametrize("method", ["pca", "tsne", "tsne-select"])
def test_reducers_keep_structure_and_place_new_rows_one_by_one(method):
    def clusters(seed):
        values, targets = blobs([40] * 3, seed, noise=6)
        values[:, :3] += 3 * np.eye(3, dtype=np.float32)[targets]
        return values, targets

    (values, targets), (new, truth) = clusters(0), clusters(1)
    reducer = fit_reducer(values, Reduce(method=method, size=3))
    known, placed = reducer.transform(values), reducer.transform(new)
    centres = np.stack([known[targets == at].mean(0) for at in range(3)])
    assert (((placed[:, None] - centres) ** 2).sum(2).argmin(1) == truth).mean() > 0.9
    np.testing.assert_allclose(reducer.transform(new[:1]), placed[:1], atol=1e-5)
    assert method != "tsne-select" or reducer.columns.tolist() == [0, 1, 2]


def test_pca_keeps_as_many_components_as_the_rows_allow():
    values = blobs([2, 2, 2], 0)[0]
    assert fit_reducer(values, Reduce(method="pca", size=50)).transform(values).shape == (6, 5)


@given(st.integers(0, 10_000))
def test_a_tree_gives_probabilities_over_its_final_classes(seed):
    random = np.random.default_rng(seed)
    steps = [[[0], [1, 2, 3]], [[1, 3], [2]], [[1], [3]]]
    scores = [log_softmax(5 * random.normal(size=(4, 2))) for _ in steps]
    np.testing.assert_allclose(np.exp(class_scores(steps, scores)).sum(1), 1)


def test_augmentation_factors_are_given_or_derived_and_capped():
    rows = pd.DataFrame({"label": ["A"] * 40 + ["B"] * 10 + ["C"] * 2})
    factors = balance.factors(rows, Balance(method="augment", factors={"A": 2}, max_factor=5))
    assert factors == {"A": 2, "B": 4, "C": 5}
    views = balance.with_views(rows, factors)
    assert views.groupby("label")["variant"].agg(["size", "max"]).to_numpy().tolist() == [
        [80, 1],
        [40, 3],
        [10, 4],
    ]


@given(st.lists(st.integers(1, 300), min_size=2, max_size=6), st.sampled_from([0, 0.5, 1]))
def test_an_epoch_evens_the_classes_and_repeats_no_row_early(counts, even):
    targets = np.repeat(np.arange(len(counts)), counts)
    order = balance.epoch_order(pd.DataFrame({"target": targets}), even, [0])
    shares = np.array(counts) ** (1 - even)
    assert len(order) == len(targets)
    assert np.abs(np.bincount(targets[order]) - len(order) * shares / shares.sum()).max() <= 1
    times = pd.Series(np.bincount(order, minlength=len(targets))).groupby(targets)
    assert (times.max() - times.min() <= 1).all()


def test_figures_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    truth = random.choice(3, 300, p=[0.7, 0.2, 0.1])
    chances = softmax((random.normal(size=(300, 3)) + 1.5 * np.eye(3)[truth]).round())
    called = chances.argmax(1)
    found = measure(truth, called, chances, list("abc"), ClusterBootstrap(range(300)))
    expected = {
        "balanced_accuracy": reference.balanced_accuracy_score(truth, called),
        "accuracy": reference.accuracy_score(truth, called),
        "precision": reference.precision_score(truth, called, average="macro"),
        "f1": reference.f1_score(truth, called, average="macro"),
        "auc": reference.roc_auc_score(truth, chances, multi_class="ovr"),
    }
    for name, value in expected.items():
        assert getattr(found, name).value == pytest.approx(value)
        assert getattr(found, name).low < value < getattr(found, name).high


def test_more_pictures_of_the_same_lesions_do_not_narrow_an_interval():
    truth, called = np.arange(200) % 2, np.arange(200) % 3 % 2

    def width(copies):
        lesions = np.tile(np.arange(200), copies)
        figures = measure(
            truth[lesions],
            called[lesions],
            np.eye(2)[called[lesions]],
            ["a", "b"],
            ClusterBootstrap(lesions),
        )
        return figures.accuracy.high - figures.accuracy.low

    assert width(10) == pytest.approx(width(1), rel=1e-4)


def test_the_rule_calibrates_refers_and_uses_details_only_when_given():
    random = np.random.default_rng(0)
    truth = random.choice(2, 12_000, p=[0.15, 0.85])
    scores = log_softmax(6 * (random.normal(size=(12_000, 2)) + 1.4 * np.eye(2)[truth]))
    rows = pd.DataFrame({"label": np.array(["MEL", "NV"])[truth], "group": range(12_000)})
    rows = rows.assign(role=np.repeat(["train", "validation", "test"], 4000), sex="", site="")
    rows["age"] = random.normal(70 - 25 * truth, 12).clip(0, 99)
    dataset, recipe = Dataset(rows, ["MEL", "NV"], []), parse_recipe(read_recipe("demo"))
    rule, test = fit_rule(Tuning(dataset), recipe, scores[4000:8000]), slice(8000, None)
    alone, informed = (rule.answer(scores[test], c) for c in (None, patient_details(rows[test])))
    figures = measure(truth[test], *alone[:2], dataset.classes, ClusterBootstrap(range(4000)))
    assert figures.calibration_error.value < 0.02
    assert alone.refer[truth[test] == 0].mean() == pytest.approx(0.95, abs=0.025)
    assert (
        balanced_accuracy(truth[test], informed.decisions) > figures.balanced_accuracy.value + 0.03
    )
    blank = rule.answer(scores[test], patient_details(rows[test].assign(age=np.nan)))
    np.testing.assert_allclose(blank.probabilities, alone.probabilities)
