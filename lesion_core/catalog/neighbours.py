"""Finding each picture's few nearest others, by its keypoints or by its features."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import faiss
import numpy as np
import scipy.linalg
from scipy.sparse import coo_array

from lesion_core.catalog.picture_joins import FITTED_ROWS
from lesion_core.imaging.sketch import mirrored

CANDIDATES = 20
_LISTS_SEARCHED = 8
_FEW_QUERIES = 16_000  # comparing so few with every code is cheaper than sorting the codes
_VOTERS, _MATCHES, _CODES_COMPARED, _LEAST_VOTES = 48, 12, 2048, 0.2
_COLUMNS, _AXES, _ROWS_COMPARED, _SHORTLIST = 4096, 512, 32_768, 96


class _Codes:
    """Binary codes, of which a query is compared with about `compared`, however many there are."""

    def __init__(self, codes: np.ndarray, queries: int, compared: int) -> None:
        faiss.omp_set_num_threads(1)  # so that the index is the same each time
        bits, lists = 8 * codes.shape[1], len(codes) * _LISTS_SEARCHED // compared
        if queries < _FEW_QUERIES or lists <= _LISTS_SEARCHED:
            self.index: Any = faiss.IndexBinaryFlat(bits)
        else:
            self.centres = faiss.IndexBinaryHNSW(bits, 16)
            self.centres.add(codes[np.random.default_rng(0).choice(len(codes), lists, False)])
            self.index = faiss.IndexBinaryIVF(self.centres, bits, lists)
            self.index.is_trained, self.index.nprobe = True, _LISTS_SEARCHED
        self.index.add(codes)

    def nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The distances and positions of the nearest codes. A position is -1 if there is none."""
        faiss.omp_set_num_threads(1)  # it holds for one thread, and callers bring their own
        return self.index.search(queries, count)


class Keypoints:
    """Each keypoint of a picture votes for the pictures that have one unusually like it."""

    def __init__(self, sketches: np.ndarray, asked: int) -> None:
        self.sketches = sketches
        self.owners, codes = self._voters(np.arange(len(sketches)))
        self.codes = _Codes(codes, 2 * _VOTERS * asked, _CODES_COMPARED)

    def candidates(self, pictures: np.ndarray) -> list[np.ndarray]:
        """For each picture, the others that get enough votes, the most first."""
        voters, codes = self._voters(pictures)
        distance, found = self.codes.nearest(np.vstack([codes, mirrored(codes)]), _MATCHES)
        rows, columns = np.nonzero(found >= 0)
        # A keypoint that many pictures have, as of a caption, is no nearer to any one of them.
        last = np.where(found >= 0, distance, 1).max(1, initial=1)[rows]
        voters, owners = np.tile(voters, 2)[rows], self.owners[found[rows, columns]]
        weights = (1 - distance[rows, columns] / last) ** 1.5 * (pictures[voters] != owners)
        votes = coo_array((weights, (voters, owners)), (len(pictures), len(self.sketches))).tocsr()
        ends = votes.indptr[1:-1]
        return [
            others[
                np.argsort(-counts, kind="stable")[: min(CANDIDATES, sum(counts > _LEAST_VOTES))]
            ]
            for others, counts in zip(
                np.split(votes.indices, ends), np.split(votes.data, ends), strict=True
            )
        ]

    def _voters(self, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        real = np.arange(_VOTERS) < self.sketches["count"][pictures, None]
        return np.nonzero(real)[0], self.sketches["codes"][pictures, :_VOTERS][real]


Transform = Callable[[np.ndarray], np.ndarray]
ReadFeatures = Callable[[Sequence[int], Transform], np.ndarray]  # of the pictures at these places


class Likeness:
    """The cosine between whitened features. Whitening mutes what many pictures share, such as a
    diagnosis or a camera, and leaves what is particular to a lesion."""

    def __init__(self, pictures: np.ndarray, read: ReadFeatures, asked: int) -> None:
        """`pictures` are the places, in rising order, of those that have features."""
        spaced = pictures[:: -(-len(pictures) // FITTED_ROWS)]
        self.pictures, self.vectors = pictures, read(pictures.tolist(), _whitening(spaced, read))
        self.signs = np.packbits(self.vectors > 0, axis=1)
        self.codes = _Codes(self.signs, min(CANDIDATES * asked, len(pictures)), _ROWS_COMPARED)
        self.near = np.zeros((len(pictures), min(CANDIDATES, len(pictures) - 1)), np.int32)
        self.cosines = np.zeros(self.near.shape, np.float32)
        self.crowds = np.full(len(pictures), np.nan)

    def candidates(self, pictures: np.ndarray) -> list[dict[int, float]]:
        """For each picture, the others that are most like it, the likest first. A pair's score is
        how far it stands out from its crowd, in standard deviations of unrelated pictures."""
        self._search(asked := np.flatnonzero(np.isin(self.pictures, pictures)))
        self._search(np.unique(near := self.near[asked]))
        crowds = np.maximum(self.crowds[asked, None], self.crowds[near])
        scores = (self.cosines[asked] - crowds) * self.vectors.shape[1] ** 0.5
        rows = zip(self.pictures[near].tolist(), scores.tolist(), strict=True)
        found = dict(zip(self.pictures[asked].tolist(), rows, strict=True))
        return [dict(zip(*found.get(n, ((), ())), strict=True)) for n in pictures.tolist()]

    def between(self, some: Collection[int], others: Collection[int]) -> float:
        """The cosine between two sets' means, on the scale of the scores."""
        sums = []
        for members in map(sorted, (some, others)):
            rows = np.searchsorted(self.pictures, members).clip(max=len(self.pictures) - 1)
            sums.append(self.vectors[rows[self.pictures[rows] == members]].sum(0))
        lengths = np.linalg.norm(sums, axis=1).prod() + 1e-12
        return float(sums[0] @ sums[1] / lengths * self.vectors.shape[1] ** 0.5)

    def _search(self, rows: np.ndarray) -> None:
        """Shortlist by signs, then rank exactly. The crowd is those just past the candidates."""
        rows, kept = rows[np.isnan(self.crowds[rows])], self.near.shape[1]
        shortlists = self.codes.nearest(self.signs[rows], min(_SHORTLIST, len(self.signs)))[1]
        for row, others in zip(rows, shortlists, strict=True):
            cosines = np.where(others < 0, -1, self.vectors[others] @ self.vectors[row])
            order = np.argsort(np.where(others == row, 2, -cosines), kind="stable")[:-1]
            self.near[row], self.cosines[row] = others[order[:kept]], cosines[order[:kept]]
            self.crowds[row] = cosines[order[min(kept, len(order) // 2) : 2 * kept]].mean()


def _whitening(sample: np.ndarray, read: ReadFeatures) -> Transform:
    """Neighbouring features say much the same, so wide rows are thinned to save time."""

    def thinned(values: np.ndarray) -> np.ndarray:
        return values[:, :: max(1, values.shape[1] // _COLUMNS)]

    values = read(sample.tolist(), thinned)
    mean, scale = values.mean(0), values.std(0) + 1e-6
    values = (values - mean) / scale
    count = len(values)
    last = count - max(1, min(_AXES, count // 3, values.shape[1])), count - 1
    variances, turn = scipy.linalg.eigh(values @ values.T, subset_by_index=last)
    axes = values.T @ turn / (variances + 1e-6 * variances[-1] + 1e-12) / scale[:, None]

    def whiten(values: np.ndarray) -> np.ndarray:
        white = (thinned(values) - mean) @ axes
        return white / (np.linalg.norm(white, axis=1, keepdims=True) + 1e-12)

    return whiten
