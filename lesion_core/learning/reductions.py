"""Reducers of stored features, and the reduced rows that systems share while they train."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from lesion_core.learning.inference import Fitted, reduce
from lesion_core.learning.reducers import fit_reducer, width_of
from lesion_core.recipes.schema import Reduce
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.packing import pack, unpack
from lesion_core.store.results import ResultSet, Row
from lesion_core.store.workspace import Workspace

TRAIN_VERSION = 1  # of reducers and of the systems that build on them
_SHARED = "reduced"


class Reduction(NamedTuple):
    workspace: str
    features: str
    settings: Reduce
    rows: list[Row]  # to fit on
    seed: int

    @property
    def key(self) -> str:
        return key_of(TRAIN_VERSION, *self[1:])


def reducer_of(reduction: Reduction, read: Callable[[], np.ndarray]) -> Fitted:
    """`read` gives the features of the reduction's rows."""

    def fit() -> bytes:
        return pack(fit_reducer(read(), reduction.settings, reduction.seed))

    return unpack(Workspace(reduction.workspace).cached("reducers", reduction.key, "npz", fit))


def share(reductions: Sequence[Reduction], rows: list[Row], threads: int = 1) -> None:
    """Fit these reducers of one sample, and put `rows` through them all in one read."""
    workspace = Workspace(reductions[0].workspace)
    results = ResultSet(workspace.results(reductions[0].features))
    with threadpool_limits(threads):
        sample = cache(lambda: results.values(reductions[0].rows))
        fitted = [(own, reducer_of(own, sample)) for own in reductions]
        sample.cache_clear()
        reducers = {_key(own.key, f, rows): f for own, f in fitted if own.settings.method != "none"}
        if set(reducers) <= set((workspace / f"artifacts/{_SHARED}").names()):
            return
        values = _through(list(reducers.values()), results, rows)
    for key, own in zip(reducers, values, strict=True):
        workspace.store_artifact(_SHARED, key, "npz", pack(own))


def reduced(workspace: Workspace, part: Fitted, results: ResultSet, rows: list[Row]) -> np.ndarray:
    """`rows` through the reducer of a system's input."""
    if data := workspace.artifact(_SHARED, _key(part["id"], part["reducer"], rows)):
        return unpack(data)
    return _through([part["reducer"]], results, rows)[0]


def unshare(workspace: Workspace) -> None:
    workspace.remove(f"artifacts/{_SHARED}")


def _key(reduction: str, reducer: Fitted, rows: list[Row]) -> str:
    """With the reducer's own numbers: fitted again on another machine, its axes may turn."""
    return key_of(reduction, [checksum(reducer[name].tobytes()) for name in sorted(reducer)], rows)


def _through(reducers: list[Fitted], results: ResultSet, rows: list[Row]) -> list[np.ndarray]:
    values = results.values(rows, lambda block: np.hstack([reduce(f, block) for f in reducers]))
    return np.hsplit(values, np.cumsum([width_of(f) for f in reducers[:-1]], dtype=int))
