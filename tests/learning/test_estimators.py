import io
import json
import zipfile

import numpy as np
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression

from lesion_core.errors import LesionError, UnusableModel
from lesion_core.learning.classifiers import fit_classifier, try_estimator
from lesion_core.learning.estimators import load, store
from lesion_core.learning.fitted import Estimator
from lesion_core.recipes.schema import Classifiers, System

TARGETS = np.arange(90) % 3
VALUES = (np.random.default_rng(0).normal(size=(90, 3)) + 4 * np.eye(3)[TARGETS]).astype("float32")


@pytest.mark.parametrize(
    "name",
    [
        "neural_network.MLPClassifier",
        "calibration.CalibratedClassifierCV",
        "gaussian_process.GaussianProcessClassifier",
        "neighbors.KNeighborsClassifier",
        "ensemble.HistGradientBoostingClassifier",
        "svm.LinearSVC",
    ],
)
def test_a_classifier_that_is_accepted_can_be_stored_and_used(name):
    try_estimator(system := System(classifier=f"sklearn.{name}"))
    train = VALUES, TARGETS, np.ones(90)
    fitted = Estimator.from_bytes(
        fit_classifier(system, Classifiers(), train, train[:2], 3).to_bytes()
    )
    assert (fitted.log_probabilities(VALUES).argmax(1) == TARGETS).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("naive_bayes.MultinomialNB", {}, "negative"),
        ("svm.SVC", {"kernel": "round"}, "'kernel' parameter"),
        (
            "neighbors.KNeighborsClassifier",
            {"metric": "canberra", "algorithm": "ball_tree"},
            "code",
        ),
    ],
)
def test_one_that_cannot_work_is_refused_at_the_start(name, options, cause):
    with pytest.raises(LesionError, match=cause):
        try_estimator(System(classifier=f"sklearn.{name}", options=options))


def from_another_version(rename=None):
    """A stand-in for another scikit-learn's file: ours, with its version and a name changed."""
    (data, *check), out = store(LogisticRegression().fit(VALUES, TARGETS), VALUES), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        schema = json.loads(old.read("schema.json"))
        state = schema["content"]["content"]
        state["_sklearn_version"]["content"] = '"0.99"'
        state |= {"old_name": state.pop(rename)} if rename else {}
        for name in old.namelist():
            new.writestr(name, json.dumps(schema) if name == "schema.json" else old.read(name))
    return out.getvalue(), *check


def test_another_versions_classifier_works_the_same_or_both_versions_are_named():
    assert (load(*from_another_version())(VALUES).argmax(1) == TARGETS).mean() > 0.9
    other_answers = *from_another_version()[:2], np.zeros((16, 3))
    for stored in (from_another_version("coef_"), other_answers):
        with pytest.raises(UnusableModel, match=rf"scikit-learn 0\.99.* {sklearn.__version__}"):
            load(*stored)
