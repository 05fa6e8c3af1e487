"""Small numeric functions that fitting, prediction and evaluation share. They need only NumPy."""

import numpy as np

FLOOR = 1e-3  # added to a share of votes, so that no class gets a probability of zero


def softmax(scores: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(scores))


def log_softmax(scores: np.ndarray) -> np.ndarray:
    scores = scores - scores.max(1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(1, keepdims=True))


def balanced_accuracy(truth: np.ndarray, decisions: np.ndarray) -> float:
    return float(np.mean([(decisions[truth == c] == c).mean() for c in np.unique(truth)]))


def balanced_loss(truth: np.ndarray, scores: np.ndarray) -> float:
    """Log loss with equal class weights. On few lesions it is far less noisy than recall."""
    losses = -log_softmax(scores)[np.arange(len(truth)), truth]
    return float(np.mean([losses[truth == c].mean() for c in np.unique(truth)]))


def squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    distances = (-2 * rows) @ others.T
    distances += np.einsum("ij,ij->i", rows, rows)[:, None]
    distances += np.einsum("ij,ij->i", others, others)
    return np.maximum(distances, 0, out=distances)


def rbf_kernel(rows: np.ndarray, others: np.ndarray, gamma: float) -> np.ndarray:
    kernel = squared_distances(rows, others)
    kernel *= -gamma
    return np.exp(kernel, out=kernel)


def unit_rows(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)


def nearest(rows: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    """For each row, the indices of the `count` nearest others, in no particular order."""
    count = min(count, len(others))
    return np.argpartition(squared_distances(rows, others), count - 1, axis=1)[:, :count]
