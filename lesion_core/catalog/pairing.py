"""Searching a gallery for the pictures that belong together.

Fingerprints, keypoints and features each propose a few pairs, and aligning a pair confirms it.
Features alone join a few more. A pair that is already connected is passed over, so the joins form
a forest, and their number grows with the pictures and not with the pairs.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from lesion_core.catalog.fingerprint import near_pairs
from lesion_core.catalog.neighbours import Keypoints, Likeness, ReadFeatures
from lesion_core.catalog.picture_joins import Join, Kind
from lesion_core.imaging.alignment import COPY, agreement
from lesion_core.machine.limits import cores
from lesion_core.machine.processes import map_ahead

_BLOCK = 2048
# A picture's candidates of one sort are given up after so many failures: more, if it or many
# others have shown that lesions are photographed again.
_FAILURES, _MORE_FAILURES, _MANY = 2, 5, 0.25
_FEWEST_KEYPOINTS, _FEWEST_FOR_LIKENESS = 12, 6
_LARGEST_ALIKE = 40  # pictures in a group that features alone may make
_LEAST_SHARE = 0.01
_WEIGHT_OF_PAST = 20  # in pictures


class Gallery(NamedTuple):
    """What is known of each picture, in the order of `contents`."""

    contents: Sequence[str]
    fingerprints: np.ndarray
    sketches: np.ndarray  # all zero where there is none
    with_features: np.ndarray  # the places of those whose features can be read
    read_features: ReadFeatures


def search(
    gallery: Gallery, new: Collection[str], known: Iterable[Join] = ()
) -> Iterator[tuple[list[str], list[Join]]]:
    """Block by block, the `new` contents that have been searched, and the joins that they gave."""
    forest, new = _Forest(gallery, known), set(new)
    asked = np.flatnonzero([content in new for content in gallery.contents])
    if not len(asked):
        return
    keypoints, likeness = Keypoints(gallery.sketches, len(asked)), None
    if len(gallery.with_features) >= _FEWEST_FOR_LIKENESS:
        likeness = Likeness(gallery.with_features, gallery.read_features, len(asked))

    def candidates(block: np.ndarray) -> tuple[list[np.ndarray], list[dict[int, float]]]:
        alike = likeness.candidates(block) if likeness else [{} for _ in block]
        return keypoints.candidates(block), alike

    forest.join_by_fingerprint(asked)
    blocks = np.array_split(asked, -(-len(asked) // _BLOCK))
    threads = min(cores(), 4)
    for block, (voted, alike) in zip(
        blocks, map_ahead(candidates, blocks, threads, threads), strict=True
    ):
        pictures = block.tolist()
        for picture, by_votes, by_features in zip(pictures, voted, alike, strict=True):
            forest.join_aligned(picture, by_votes.tolist())
            forest.join_aligned(picture, by_features)
        if likeness:
            forest.join_alike(dict(zip(pictures, alike, strict=True)), likeness)
        yield [gallery.contents[picture] for picture in pictures], forest.take_joins()


def all_alignments(gallery: Gallery) -> Iterator[Join]:
    """Every pair of a few pictures that aligns, where `search` only connects them."""
    for (first, one), (second, other) in itertools.combinations(
        zip(gallery.contents, gallery.sketches, strict=True), 2
    ):
        if score := agreement(one, other):
            yield Join(first, second, _kind(score), round(score, 3))


def _kind(agreement: float) -> Kind:
    return "copy" if agreement >= COPY else "aligned"


def least_likeness(share: float) -> float:
    """The score from which features alone join, given the share of pictures that were aligned
    with another photograph. Where lesions are seldom photographed twice, a likeness is more often
    chance; where they often are, alignment has probably missed some."""
    return 2.2 - 1.3 * math.log(share) if share >= _LEAST_SHARE else math.inf


class _Forest:
    """The joins so far. Ids can overrule `alike` ones, so those never stand in for an alignment."""

    def __init__(self, gallery: Gallery, known: Iterable[Join]) -> None:
        self.gallery, places = gallery, range(len(gallery.contents))
        self.confirmed, self.all = DisjointSet(places), DisjointSet(places)
        self.rephotographed = np.zeros(len(places), bool)
        self.failed: set[tuple[int, int]] = set()
        self.joins: list[Join] = []
        self.searches = self.alignments = 0
        place = dict(zip(gallery.contents, places, strict=True))
        for join in known:
            if join.first in place and join.second in place:
                self._connect(place[join.first], place[join.second], join.kind)

    def take_joins(self) -> list[Join]:
        joins, self.joins = self.joins, []
        return joins

    def join_by_fingerprint(self, asked: np.ndarray) -> None:
        """A fingerprint has the last word only on a picture that cannot be aligned."""
        order = np.concatenate([asked, np.setdiff1d(np.arange(len(self.rephotographed)), asked)])
        pairs = near_pairs(self.gallery.fingerprints[order], len(asked))
        plain = self.gallery.sketches["count"] < _FEWEST_KEYPOINTS
        for one, other in order[pairs[pairs[:, 0] < len(asked)]].tolist():
            if not (plain[one] or plain[other]):
                self.join_aligned(one, [other])
            elif not self.confirmed.connected(one, other):
                self._join(one, other, "copy", 1)

    def join_aligned(self, picture: int, candidates: Iterable[int]) -> None:
        sketches, failures = self.gallery.sketches, 0
        keen = self.rephotographed[picture] or self.alignments > _MANY * self.searches
        self.searches += 1
        for other in candidates:
            if self.confirmed.connected(picture, other):
                continue
            pair = min(picture, other), max(picture, other)
            if pair not in self.failed and (score := agreement(sketches[picture], sketches[other])):
                self._join(picture, other, _kind(score), score)
                continue
            self.failed.add(pair)
            if (failures := failures + 1) == (_MORE_FAILURES if keen else _FAILURES):
                return

    def join_alike(self, candidates: dict[int, dict[int, float]], likeness: Likeness) -> None:
        """Each picture proposes its likest one outside its own group. Their groups must be alike
        as wholes too, since two pictures can be alike only in a flaw that they share."""
        now, past = self.rephotographed[list(candidates)], self.rephotographed.mean()
        least = least_likeness((now.sum() + _WEIGHT_OF_PAST * past) / (len(now) + _WEIGHT_OF_PAST))
        proposals = []
        for picture, scores in candidates.items():
            outside = (other for other in scores if not self.confirmed.connected(picture, other))
            if (other := next(outside, None)) is not None and scores[other] >= least:
                proposals.append((scores[other], picture, other))
        for score, one, other in sorted(proposals, reverse=True):
            size = self.all.subset_size(one) + self.all.subset_size(other)
            if size > _LARGEST_ALIKE or self.all.connected(one, other):
                continue
            whole = likeness.between(self.all.subset(one), self.all.subset(other))
            if score + whole - likeness.between([one], [other]) >= least:
                self._join(one, other, "alike", score)

    def _join(self, one: int, other: int, kind: Kind, score: float) -> None:
        first, second = sorted(self.gallery.contents[n] for n in (one, other))
        self.joins.append(Join(first, second, kind, round(score, 3)))
        self.alignments += 2 * (kind == "aligned")  # a picture is searched by votes and by features
        self._connect(one, other, kind)

    def _connect(self, one: int, other: int, kind: Kind) -> None:
        self.all.merge(one, other)
        if kind != "alike":
            self.confirmed.merge(one, other)
        if kind == "aligned":
            self.rephotographed[[one, other]] = True
