"""Reducers of stored features, and the reduced rows that systems share while they train."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from lesion_core.learning.fitted import Input, Reducer
from lesion_core.learning.reducers import fit_reducer
from lesion_core.recipes.schema import Reduce
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.packing import pack, unpack
from lesion_core.store.results import ResultSet, Row
from lesion_core.store.workspace import Workspace

TRAIN_VERSION = 2  # of reducers and of the systems that build on them
_SHARED = "reduced"


class Reduction(NamedTuple):
    """All that decides a reducer."""

    workspace: str
    features: str
    settings: Reduce
    rows: list[Row]  # to fit on
    seed: int

    @property
    def key(self) -> str:
        return key_of(TRAIN_VERSION, *self[1:])


def reducer_of(reduction: Reduction, read: Callable[[], np.ndarray]) -> Reducer:
    """The cached reducer. If it has to be fitted, `read` gives the features of its rows."""

    def fit() -> bytes:
        return fit_reducer(read(), reduction.settings, reduction.seed).to_bytes()

    workspace = Workspace(reduction.workspace)
    return Reducer.from_bytes(workspace.cached("reducers", reduction.key, "npz", fit))


def share(reductions: Sequence[Reduction], rows: list[Row], threads: int = 1) -> None:
    """Fit reducers that have the same training rows, and store `rows` as each reduces them."""
    workspace = Workspace(reductions[0].workspace)
    results = ResultSet(workspace.results(reductions[0].features))
    with threadpool_limits(threads):
        sample = cache(lambda: results.values(reductions[0].rows))
        fitted = [(reduction, reducer_of(reduction, sample)) for reduction in reductions]
        sample.cache_clear()
        reducers = {
            _key(reduction.key, reducer, rows): reducer
            for reduction, reducer in fitted
            if reduction.settings.method != "none"
        }
        if set(reducers) <= set((workspace / f"artifacts/{_SHARED}").names()):
            return
        arrays = _transform(list(reducers.values()), results, rows)
    for key, values in zip(reducers, arrays, strict=True):
        workspace.store_artifact(_SHARED, key, "npz", pack(values))


def reduced(workspace: Workspace, source: Input, results: ResultSet, rows: list[Row]) -> np.ndarray:
    """`rows` as a system's input reduces them: shared ones if there are any."""
    if data := workspace.artifact(_SHARED, _key(source.id, source.reducer, rows)):
        return unpack(data)
    return results.values(rows, source.reducer.transform)


def unshare(workspace: Workspace) -> None:
    workspace.remove(f"artifacts/{_SHARED}")


def _key(reduction: str, reducer: Reducer, rows: list[Row]) -> str:
    """It covers the reducer's numbers: fitted again on another machine, its axes may turn."""
    sums = [checksum(array.tobytes()) for _, array in reducer if array is not None]
    return key_of(reduction, sums, rows)


def _transform(reducers: list[Reducer], results: ResultSet, rows: list[Row]) -> list[np.ndarray]:
    """Each part is read once for all reducers."""
    values = results.values(rows, lambda block: np.hstack([r.transform(block) for r in reducers]))
    return np.hsplit(values, np.cumsum([reducer.width for reducer in reducers[:-1]], dtype=int))
