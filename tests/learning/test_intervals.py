"""Intervals, curves, comparisons and the referral threshold, on simulated predictions."""

import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn import metrics as reference

from lesion_core.evaluation.comparisons import compare
from lesion_core.evaluation.intervals import ClusterBootstrap, estimate
from lesion_core.evaluation.metrics import curves, measure
from lesion_core.learning.calibration import Tuning, fit_rule
from lesion_core.learning.dataset import Dataset, deal, held_back
from lesion_core.learning.decision import patient_details
from lesion_core.learning.maths import log_softmax, softmax
from lesion_core.recipes.loading import parse_recipe, read_recipe

sys.path.append(str(ROOT / "benchmarks"))
from intervals import coverage


@pytest.mark.parametrize(
    "case, least", [("2 classes, 300 lesions", 0.91), ("a class of ten, hard", 0.88)]
)
def test_every_kind_of_interval_covers(case, least):
    """The limits allow for the noise of 400 repeats. benchmarks/intervals.py has more."""
    found = coverage(case, 400)
    assert min(found.values()) >= least, found
    assert np.mean(list(found.values())) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("hits", [0, 3, 9, 10])
def test_a_proportion_gets_the_mid_p_interval(hits):
    def tail(p, target):
        return stats.binom.sf(hits, 10, p) + stats.binom.pmf(hits, 10, p) / 2 - target

    low = optimize.brentq(tail, 0, 1, 0.025) if hits else 0
    high = optimize.brentq(tail, 0, 1, 0.975) if hits < 10 else 1
    found = estimate(ClusterBootstrap(range(10)).share(np.arange(10) < hits, np.ones(10, bool)))
    assert (found.low, found.high) == pytest.approx((low, high), abs=0.03)


def test_no_interval_of_a_perfect_score_is_a_point():
    truth = np.arange(30) % 3
    found = measure(
        truth, truth, softmax(9 * np.eye(3)[truth]), list("abc"), ClusterBootstrap(range(30))
    )
    for name in ("balanced_accuracy", "accuracy", "specificity", "precision", "f1", "auc"):
        assert getattr(found, name).value == 1 and getattr(found, name).low < 0.995, name


@given(st.integers(0, 1000), st.integers(6, 300), st.integers(0, 3))
def test_the_area_under_a_drawn_curve_is_the_auc(seed, size, digits):
    truth = np.arange(size) % 3
    chances = softmax(
        (np.random.default_rng(seed).normal(size=(size, 3)) + np.eye(3)[truth]).round(digits)
    )
    across, up = curves(truth, chances, list("abc")).roc["a"]
    auc = reference.roc_auc_score(truth == 0, chances[:, 0])
    assert np.trapezoid(up, across) == pytest.approx(auc, abs=1e-4)
    assert ClusterBootstrap(range(size)).auc(truth == 0, chances[:, 0])[0] == pytest.approx(auc)


def test_comparisons_are_paired_and_widen_with_their_number():
    random, truth = np.random.default_rng(0), np.arange(600) % 2
    good = truth ^ (random.random(600) < 0.3)
    systems = {"good": good, "worse": np.where(random.random(600) < 0.05, 1 - truth, good)}
    draws = ClusterBootstrap(range(600))
    (alone,) = compare(truth, systems, draws)
    assert not alone.within_noise and alone.p < 0.05 and 0 < alone.interval[0] < 0.035
    others = {str(n): truth ^ (random.random(600) < 0.3) for n in range(4)}
    among, *rest = compare(truth, systems | others, draws)
    assert np.ptp(among.interval) > 1.3 * np.ptp(alone.interval)
    assert all(pair.within_noise for pair in rest if pair.first != "worse")


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from("abc")), min_size=1), st.integers(2, 5)
)
def test_folds_never_divide_a_group_and_no_class_is_held_back_whole(pairs, count):
    rows = pd.DataFrame(pairs, columns=["group", "label"])
    for parts in (deal(rows, "label", count, 0), held := held_back(rows, "label", 0)):
        assert parts.groupby(rows["group"]).nunique().max() == 1
    assert set(rows["label"][~held]) == set(rows["label"])


def test_the_referral_promise_holds_on_average_with_and_without_details():
    """A few lesions have many pictures, and only some have an age."""
    random, recipe, caught = np.random.default_rng(0), parse_recipe(read_recipe("demo")), []
    for _ in range(40):
        groups = np.repeat(np.arange(1500), random.choice([1, 12], 1500, p=[0.9, 0.1]))
        truth = (random.random(1500) < 0.75).astype(int)[groups]
        scores = log_softmax(3 * (random.normal(size=(1500, 2))[groups] + 1.4 * np.eye(2)[truth]))
        ages = np.where(
            groups % 3, (65 - 20 * truth + random.normal(0, 12, 1500)[groups]).clip(0), np.nan
        )
        rows = pd.DataFrame({"label": np.array(["MEL", "NV"])[truth], "group": groups, "age": ages})
        rows = rows.assign(role=np.where(groups < 500, "train", "test"), sex="", site="")
        dataset = Dataset(rows, ["MEL", "NV"], [], inner=3)
        tuning = Tuning(dataset, dataset.inner_folds(0))
        rule = fit_rule(tuning, recipe, scores[tuning.rows.index])
        ill = dataset.part("test").query("label == 'MEL'").drop_duplicates("group")
        caught.append(
            [rule.answer(scores[ill.index], d).refer.mean() for d in (None, patient_details(ill))]
        )
    assert np.mean(caught, 0) == pytest.approx([0.955, 0.955], abs=0.012)
