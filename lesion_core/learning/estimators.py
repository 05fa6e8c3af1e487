"""A user's scikit-learn classifier as bytes that hold no code, and back."""

import io
import json
import warnings
import zipfile
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np
import skops.io
from sklearn.exceptions import InconsistentVersionWarning

from lesion_core.errors import LesionError, UnusableModel
from lesion_core.learning.maths import FLOOR

# These parts of classifiers are data, but skops leaves it to the caller to say so.
_TRUSTED = (
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
    "sklearn.gaussian_process.kernels.ConstantKernel",
    "sklearn.gaussian_process.kernels.Product",
    "sklearn.gaussian_process.kernels.RBF",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.metrics._dist_metrics.MinkowskiDistance64",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
)
_PROBE_ROWS = 16


def store(estimator: Any, rows: np.ndarray) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The estimator's bytes, some blends of `rows`, and its answers for those."""
    random = np.random.default_rng(0)
    probe = rows[random.integers(len(rows), size=(8, _PROBE_ROWS))].mean(0)
    return (data := skops.io.dumps(estimator)), probe, load(data)(probe)


def load(
    data: bytes, probe: np.ndarray | None = None, answers: np.ndarray | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows to scores. Another version of scikit-learn must first reproduce the
    `answers` for `probe`."""
    types = skops.io.get_untrusted_types(data=data)
    if foreign := [name for name in types if name not in _TRUSTED]:
        raise LesionError(f"A model may not hold code, and this one has: {', '.join(foreign)}.")
    theirs, ours = _fitted_with(data), metadata.version("scikit-learn")
    try:
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            estimator = skops.io.loads(data, trusted=types)
        if theirs != ours:
            zeros = np.zeros((1, estimator.n_features_in_), np.float32)
            found = _scores(estimator, zeros if probe is None else probe)
            np.testing.assert_allclose(found, found if answers is None else answers, atol=1e-2)
    except Exception as error:  # another version's object can fail in any way
        if theirs == ours:
            raise
        raise UnusableModel(
            f"The model's classifier was fitted with scikit-learn {theirs}, and does not work the "
            f"same with {ours}, which is installed. Install scikit-learn=={theirs}, or train it "
            "again with `lesion run`."
        ) from error
    return lambda rows: _scores(estimator, rows)


def _fitted_with(data: bytes) -> str:
    """scikit-learn puts its version into the state of each estimator."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        state = json.loads(archive.read("schema.json"))["content"]["content"]
    return json.loads(state["_sklearn_version"]["content"])


def _scores(estimator: Any, rows: np.ndarray) -> np.ndarray:
    if hasattr(estimator, "predict_proba"):
        return np.log(estimator.predict_proba(rows) + FLOOR)
    return estimator.decision_function(rows).reshape(len(rows), -1)
