"""The pairs of images that their pictures join, as a workspace remembers them."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

import pyarrow as pa

from lesion_core.store.formats import from_parquet, to_parquet
from lesion_core.store.workspace import Workspace

FITTED_ROWS = 2000  # likeness is fitted on at most so many pictures
Kind = Literal["copy", "aligned", "alike"]
KINDS: tuple[Kind, ...] = ("copy", "aligned", "alike")  # the surest first
_SEARCHED = "searched"
_SCHEMA = pa.schema(
    dict.fromkeys(("first", "second", "kind"), pa.string()) | {"score": pa.float64()}
)


class Join(NamedTuple):
    """Two contents. A `copy` is the same photograph, `aligned` pictures show the same patch of
    skin, and `alike` ones only have unusually close features."""

    first: str
    second: str
    kind: Kind
    score: float


class PictureJoins:
    """The joins found so far. They outlive deleted images, as the split does.

    `searched` gives, for each content, the number of pictures among which it was searched.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._document = workspace.state("joins", "parquet")
        self.searched: dict[str, int] = {}
        joins = []
        for data in self._document.versions():
            for row in zip(*from_parquet(data).to_pydict().values(), strict=True):
                if row[2] == _SEARCHED:
                    self.searched[row[0]] = int(row[3])
                else:
                    joins.append(Join(*row))
        self.joins = list(dict.fromkeys(joins))

    def due(self, contents: Collection[str], sketched: Collection[str]) -> list[str]:
        """The contents to search. Likeness is weak among few pictures, so the first ones are
        searched again whenever the collection has doubled."""
        again_below = min(FITTED_ROWS, len(contents) // 2 + 1)
        return [
            content
            for content in contents
            if content not in self.searched
            or (self.searched[content] < again_below and content in sketched)
        ]

    def add(self, searched: dict[str, int], joins: Iterable[Join]) -> None:
        self.searched |= searched
        self.joins = list(dict.fromkeys([*self.joins, *joins]))

    def drop(self, contents: Collection[str]) -> None:
        """Drop these contents. Those that they joined are searched again, to join each other."""
        touched = [join for join in self.joins if join.first in contents or join.second in contents]
        for content in (*contents, *(content for join in touched for content in join[:2])):
            self.searched.pop(content, None)
        self.joins = sorted(set(self.joins) - set(touched))

    def save(self) -> None:
        rows = [*self.joins, *((c, "", _SEARCHED, among) for c, among in self.searched.items())]
        columns = [[row[n] for row in rows] for n in range(len(_SCHEMA))]
        self._document.replace(to_parquet(pa.table(columns, schema=_SCHEMA)))
