"""Fitting reducers. Each standardises, and gives rows whose mean squared length is 1."""

import numpy as np
import scipy.linalg

from lesion_core.learning.fitted import Reducer
from lesion_core.recipes.schema import Reduce

MAX_ROWS = 10_000  # more rows would cost time and memory, and hardly move a component
_TSNE_INPUT, _TSNE_NEIGHBOURS = 50, 15


def mean_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    spread = values.std(0)
    # A feature that hardly varies in training must not explode on a new image.
    floor = 0.05 * np.median(spread[spread > 0]) if spread.any() else 1
    return values.mean(0), np.maximum(spread, floor)


def fit_reducer(values: np.ndarray, settings: Reduce, seed: int = 0) -> Reducer:
    mean, scale = mean_and_scale(values)
    reducer = Reducer(mean=mean, scale=scale)
    standard = reducer.transform(values)
    if settings.method == "pca":
        axes, spreads = principal_axes(standard, settings.size, seed)
        stretch = spreads**-settings.whiten
        return reducer.replace(components=axes * stretch / np.linalg.norm(spreads * stretch))
    if settings.method in ("tsne", "tsne-select"):
        axes, _ = principal_axes(standard, _TSNE_INPUT, seed)
        embedding = embed(reference := standard @ axes, seed)
        if settings.method == "tsne":
            embedding = embedding / _length(embedding)
            return reducer.replace(components=axes, reference=reference, embedding=embedding)
        columns = np.sort(np.argsort(laplacian_scores(standard, embedding))[: settings.size])
        reducer = Reducer(columns=columns, mean=mean[columns], scale=(scale := scale[columns]))
    return reducer.replace(scale=scale * _length(reducer.transform(values)))


def principal_axes(centred: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `size` axes as columns, and the spread along each, by randomised subspace search."""
    size = min(size, len(centred) - 1, centred.shape[1])
    random = np.random.default_rng(seed)
    width = min(size + 16, *centred.shape)
    basis = centred.T @ random.standard_normal((len(centred), width), np.float32)
    basis = scipy.linalg.lu(basis, permute_l=True, check_finite=False)[0]
    basis = scipy.linalg.qr(centred.T @ (centred @ basis), mode="economic", check_finite=False)[0]
    inside = (centred @ basis).astype(np.float64)
    variances, turn = np.linalg.eigh(inside.T @ inside / len(centred))
    keep = np.argsort(-variances)[:size]
    keep = keep[: max(1, int((variances[keep] > 1e-6 * variances.max()).sum()))]
    spreads = np.sqrt(np.maximum(variances[keep], 1e-12)).astype(np.float32)
    return basis @ turn[:, keep].astype(np.float32), spreads


def embed(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """The t-SNE map of these rows, centred."""
    from openTSNE import TSNE

    if len(values) < 8 or values.shape[1] < 2:
        return np.resize(values.T, (2, len(values))).T.astype(np.float32)
    tsne = TSNE(
        perplexity=min(30, (len(values) - 1) / 3),
        early_exaggeration_iter=100,
        n_iter=200,
        negative_gradient_method="bh" if len(values) < 2500 else "fft",
        neighbors="exact",
        random_state=seed,
    )
    embedding = np.asarray(tsne.fit(values), np.float32)
    return embedding - embedding.mean(0)


def laplacian_scores(values: np.ndarray, embedding: np.ndarray) -> np.ndarray:
    """Per feature, its variation between neighbours on the map over its whole variation.

    Low is good (He, Cai and Niyogi, NIPS 2005). A constant feature scores infinity.
    """
    from sklearn.neighbors import kneighbors_graph

    graph = kneighbors_graph(embedding, min(_TSNE_NEIGHBOURS, len(embedding) - 1))
    graph = (graph + graph.T).astype(np.float32)
    degree = np.asarray(graph.sum(1)).ravel()
    centred = values - degree @ values / degree.sum()
    whole = degree @ centred**2
    local = whole - (centred * (graph @ centred)).sum(0)
    return np.divide(local, whole, out=np.full_like(whole, np.inf), where=whole > 1e-6)


def _length(rows: np.ndarray) -> np.float32:
    return np.sqrt((rows**2).sum(1).mean(), dtype=np.float32) or np.float32(1)
