"""Fitting classifiers with scikit-learn, each on balanced classes, and keeping their arrays."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from sklearn.exceptions import ConvergenceWarning

from lesion_core.errors import LesionError
from lesion_core.learning import fitted
from lesion_core.learning.fitted import AnyClassifier
from lesion_core.learning.maths import balanced_loss, rbf_kernel, unit_rows
from lesion_core.recipes import schema
from lesion_core.recipes.schema import Classifiers, System

_KERNEL_ROWS, _FOREST_DRAWS, _NEIGHBOUR_ROWS = 10_000, 20_000, 50_000
_PATIENCE = 5


class Problem(NamedTuple):
    values: np.ndarray
    targets: np.ndarray  # 0, 1, ... with no gaps
    weights: np.ndarray
    held_out_loss: Callable[[AnyClassifier], float]
    seed: int
    threads: int


def fit_classifier(
    system: System,
    settings: Classifiers,
    train: tuple[np.ndarray, np.ndarray, np.ndarray],
    held: tuple[np.ndarray, np.ndarray],
    branches: int,
    seed: int = 0,
    threads: int = 1,
) -> AnyClassifier:
    """`train` is values, targets and weights. `held` is values and targets, to stop early on."""
    present, targets = np.unique(train[1], return_inverse=True)

    def complete(classifier: AnyClassifier) -> AnyClassifier:
        return classifier.replace(branches=branches, targets=present)

    def held_out_loss(classifier: AnyClassifier) -> float:
        return balanced_loss(held[1], complete(classifier).log_probabilities(held[0]))

    problem = Problem(train[0], targets, train[2], held_out_loss, seed, threads)
    fit = _FITTERS.get(system.classifier, _fit_estimator)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return complete(
            fit(problem, settings.of(system) if system.classifier in _FITTERS else system)
        )


def make_estimator(system: System) -> Any:
    from sklearn.base import BaseEstimator, is_classifier

    module, _, name = system.classifier.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
        if not issubclass(kind, BaseEstimator) or not is_classifier(kind(**system.options)):
            raise TypeError("it is not a classifier")
    except (ImportError, AttributeError, TypeError) as error:
        raise LesionError(f"Recipe: classifier {system.classifier}: {error}") from error
    return kind(**system.options)


def try_estimator(system: System) -> None:
    """Fit, store and use it on a few made-up rows, so that one which cannot work is refused now."""
    from sklearn.utils import get_tags
    from sklearn.utils._param_validation import InvalidParameterError

    from lesion_core.learning.estimators import store

    model = make_estimator(system)
    values = np.random.default_rng(0).normal(size=(60, 20)).astype(np.float32)
    try:
        if get_tags(model).input_tags.positive_only:
            raise TypeError("it takes no negative features, and standardised ones have them")
        with warnings.catch_warnings(action="ignore"):
            store(model.fit(values, np.arange(len(values)) % 3), values)
    except (InvalidParameterError, AttributeError, TypeError, LesionError) as error:
        raise LesionError(f"Recipe: classifier {system.classifier}: {error}") from error
    except ValueError:  # its options, such as class priors, may suit only the real data
        return


def _fit_logistic(problem: Problem, settings: schema.Logistic) -> AnyClassifier:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=settings.c, max_iter=200, tol=2e-4)
    model.fit(problem.values, problem.targets, sample_weight=problem.weights)
    return fitted.DenseLayers(layers=[[model.coef_.T, model.intercept_]])


def _fit_network(problem: Problem, settings: schema.Network) -> AnyClassifier:
    from sklearn.neural_network import MLPClassifier

    gain = np.float32(np.sqrt(problem.values.shape[1]))  # the initial weights expect unit variance
    values = problem.values * gain
    model = MLPClassifier(
        settings.hidden,
        alpha=settings.decay,
        batch_size=min(settings.batch_size, max(2, len(values) // 16)),
        learning_rate_init=settings.learning_rate,
        random_state=np.random.RandomState(problem.seed),
    )
    best = fitted.DenseLayers(layers=[])
    lowest, waited, classes = np.inf, 0, np.unique(problem.targets)
    for _ in range(settings.epochs):
        model.partial_fit(values, problem.targets, sample_weight=problem.weights, classes=classes)
        layers = [
            [w.copy(), b.copy()] for w, b in zip(model.coefs_, model.intercepts_, strict=True)
        ]
        layers[0][0] *= gain
        candidate = fitted.DenseLayers(layers=layers)
        if (loss := problem.held_out_loss(candidate)) < lowest or not best.layers:
            best, lowest, waited = candidate, loss, 0
        elif (waited := waited + 1) == _PATIENCE:
            break
    return best


def _fit_forest(problem: Problem, settings: schema.Forest) -> AnyClassifier:
    """A balanced forest. Each tree draws every class equally often, and few enough rows that it
    seldom meets a rare class's image twice. Weights alone would leave rare classes in leaves too
    small for a new image to reach."""
    from sklearn.ensemble import RandomForestClassifier

    counts = np.bincount(problem.targets)
    draws = int(min(len(counts) * max(2 * counts.min(), 50), counts.sum(), _FOREST_DRAWS))
    model = RandomForestClassifier(
        settings.trees,
        min_samples_leaf=settings.leaf,
        max_samples=draws,
        n_jobs=problem.threads,
        random_state=problem.seed,
    )
    model.fit(problem.values, problem.targets, sample_weight=problem.weights)
    trees = [estimator.tree_ for estimator in model.estimators_]
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        both = np.column_stack([tree.children_left, tree.children_right])
        children.append(root + np.where(both < 0, np.arange(tree.node_count)[:, None], both))
    return fitted.Forest(
        roots=roots,
        depth=max(tree.max_depth for tree in trees),
        children=np.concatenate(children).astype(np.int32),
        feature=np.concatenate([np.maximum(tree.feature, 0) for tree in trees]).astype(np.int32),
        threshold=np.concatenate([tree.threshold for tree in trees]),
        shares=np.concatenate([tree.value[:, 0] for tree in trees]).astype(np.float32),
    )


def _fit_kernel(problem: Problem, settings: schema.Kernel) -> AnyClassifier:
    """Kernel ridge regression on the classes' indicators, by the angles between rows."""
    values, targets, weights = _at_most(problem, _KERNEL_ROWS)
    values = unit_rows(values)
    kernel = rbf_kernel(values, values, settings.gamma)
    kernel[np.diag_indices_from(kernel)] += settings.ridge / weights + 1e-3
    truth = np.eye(targets.max() + 1, dtype=np.float32)[targets]
    factor = scipy.linalg.cho_factor(kernel.T, overwrite_a=True, check_finite=False)
    weight = scipy.linalg.cho_solve(factor, truth - 1 / truth.shape[1], check_finite=False)
    weight = 8 * weight  # about the scale of log odds
    return fitted.KernelMachine(gamma=settings.gamma, support=values, weight=weight, angles=True)


def _fit_svm(problem: Problem, settings: schema.Svm) -> AnyClassifier:
    """One radial SVM to a class, on a kernel that is computed once."""
    from sklearn.svm import SVC

    values, targets, weights = _at_most(problem, _KERNEL_ROWS)
    gamma = float(1 / max(values.var(0).sum(), 1e-12))
    kernel = rbf_kernel(values, values, gamma).astype(np.float64)
    classes = [1] if targets.max() == 1 else list(range(targets.max() + 1))
    weight, bias = np.zeros((len(values), len(classes)), np.float32), np.zeros(len(classes))
    for column, target in enumerate(classes):
        model = SVC(C=settings.c, kernel="precomputed").fit(kernel, targets == target, weights)
        weight[model.support_, column], bias[column] = model.dual_coef_[0], model.intercept_[0]
    used = weight.any(1)
    support, weight = values[used], 2 * weight[used]
    return fitted.KernelMachine(gamma=gamma, support=support, weight=weight, bias=2 * bias)


def _fit_neighbours(problem: Problem, settings: schema.Neighbours) -> AnyClassifier:
    values, targets, weights = _at_most(problem, _NEIGHBOUR_ROWS)
    votes = np.eye(targets.max() + 1, dtype=np.float32)[targets] * weights[:, None]
    return fitted.NearestNeighbours(k=settings.k, rows=values, votes=votes)


def _fit_estimator(problem: Problem, system: System) -> AnyClassifier:
    from sklearn.utils.validation import has_fit_parameter

    from lesion_core.learning.estimators import store

    model = make_estimator(system)
    if model.get_params().get("random_state", 0) is None:
        model.set_params(random_state=problem.seed)
    try:
        if has_fit_parameter(model, "sample_weight"):
            model.fit(problem.values, problem.targets, sample_weight=problem.weights)
        else:
            shares = problem.weights.astype(float) / problem.weights.sum(dtype=float)
            picks = np.random.default_rng(problem.seed).choice(len(shares), len(shares), p=shares)
            picks = np.append(picks, np.unique(problem.targets, return_index=True)[1])
            model.fit(problem.values[picks], problem.targets[picks])
    except ValueError as error:
        raise LesionError(f"{system.classifier} cannot be fitted: {error}") from error
    data, probe, answers = store(model, problem.values)
    return fitted.Estimator(skops=np.frombuffer(data, np.uint8), probe=probe, answers=answers)


def _at_most(problem: Problem, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Thin out the commonest classes until `count` rows are left, and weigh the rest anew."""
    if len(problem.targets) <= count:
        return problem.values, problem.targets, problem.weights
    order = np.random.default_rng(problem.seed).permutation(len(problem.targets))
    rank = np.empty(len(order), int)
    for target in np.unique(problem.targets):
        members = order[problem.targets[order] == target]
        rank[members] = np.arange(len(members))
    keep = np.sort(np.argsort(rank, kind="stable")[:count])
    targets, weights = problem.targets[keep], problem.weights[keep]
    weights = weights / np.bincount(targets, weights)[targets]
    return problem.values[keep], targets, (weights / weights.mean()).astype(np.float32)


_FITTERS: dict[str, Callable[[Problem, Any], AnyClassifier]] = {
    "logistic": _fit_logistic,
    "kernel": _fit_kernel,
    "network": _fit_network,
    "forest": _fit_forest,
    "svm": _fit_svm,
    "neighbours": _fit_neighbours,
}
