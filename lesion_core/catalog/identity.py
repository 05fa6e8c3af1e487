"""Which images belong together, which side of the split they are on, and what a model has seen.

Training, export, evaluation, promotion and `forget` all ask this module. It works on hashes,
called group keys, of an image's content, its name, and its lesion and patient ids.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from lesion_core.catalog.fingerprint import as_array, near_pairs
from lesion_core.catalog.picture_joins import KINDS, Join
from lesion_core.catalog.vocabulary import match_key
from lesion_core.errors import LesionError
from lesion_core.recipes.schema import Split
from lesion_core.store.formats import from_parquet, to_parquet
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.workspace import Workspace

if TYPE_CHECKING:  # predicting for one image must not wait for pandas
    import pandas as pd

ROLES = ("train", "validation", "test")  # when two groups merge, the earlier role wins
FITTING_ROLES = ROLES[:2]
Fingerprints = Mapping[str, bytes]  # by content
_MOST_VISITS, _FEWEST_UNDER_PLACEHOLDER = 5, 20
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")
_ROBOFLOW = re.compile(r"(?:.*/)?([^/]+\.rf\.)[0-9a-z]+$")  # each copy has its own last part
_ISIC_ID = re.compile(r"isic_\d{7}(?!\d)")


def numbered_by_patient(rows: pd.DataFrame) -> bool | None:
    """Whether a table's lesion ids start again for each patient.

    Its patient column may really number visits, and one lesion then stands under several too. In
    doubt this gives None, and the ids count across the whole table, which makes larger groups.
    """
    both = rows[(rows["lesion"] != "") & (rows["patient"] != "")]
    sharing, patients = (
        both.groupby("lesion")["patient"].transform("nunique"),
        both["patient"].nunique(),
    )
    like_visits = patients <= _MOST_VISITS and both["lesion"].nunique() > 2 * patients
    restarts = bool(sharing.gt(1).mean() > 0.5 and sharing.max() > patients / 2)
    return None if restarts and like_visits else restarts


def links_of(lesion: str, patient: str, by_patient: bool) -> set[str]:
    """The ids that link an image to others. A spreadsheet may have turned 0007 into 7."""
    links = set()
    for spell in (str.casefold, lambda text: _LEADING_ZEROS.sub("", text.casefold())):
        scope = f"{spell(patient)}/" if by_patient else ""
        links |= {f"lesion:{scope}{spell(lesion)}"} if lesion else set()
        links |= {f"patient:{spell(patient)}"} if patient else set()
    return links


def check_ids(images: pd.DataFrame) -> None:
    """Refuse an id that must be a placeholder. Its images would all train, and for good."""
    free = images["links"][images["split"] == ""]
    for kind in ("lesion", "patient"):
        ids = (max((i for i in links if i.startswith(kind)), default=None) for links in free)
        (name, most), (_, runner_up) = [
            *Counter(filter(None, ids)).most_common(2),
            ("", 0),
            ("", 0),
        ][:2]
        if most >= max(_FEWEST_UNDER_PLACEHOLDER, len(images) / 3, 4 * runner_up):
            raise LesionError(
                f"{most:,} of the {len(images):,} labelled images have the {kind} id "
                f"{name.partition(':')[2]!r}. If that stands for an unknown one, leave those "
                "cells empty. If it is real, give these images their side in a `split` column."
            )


def group_key(link: str) -> str:
    """The hash of an id such as "lesion:12". A short id can be guessed from it."""
    return checksum(link.encode())


def joins_in_force(
    images: pd.DataFrame, joins: Iterable[Join], apart: Collection[tuple[str, str]] = ()
) -> list[Join]:
    """The joins that count, the surest first. Likeness yields to ids, and all yield to the user,
    who has told the pairs of contents in `apart` to be different lesions."""
    without_id = images[images["links"].map(len) == 0]
    loose, labelled = (
        set(rows["content"]) for rows in (without_id, without_id[without_id["label"] != ""])
    )
    # An image that awaits its label awaits its id too, and must not tie two known lesions.
    kept = [
        join
        for join in joins
        if join.kind != "alike" or labelled.intersection(join[:2]) or loose.issuperset(join[:2])
    ]
    kept.sort(key=lambda join: (KINDS.index(join.kind), -join.score, join))
    if not apart:
        return kept
    from scipy.cluster.hierarchy import DisjointSet

    group_of = dict(zip(images["content"], with_groups(images)["group"], strict=True))
    sets = DisjointSet(group_of.get(c, c) for pair in (*kept, *apart) for c in pair[:2])

    def ends(pair: Sequence[str]) -> set[str]:
        return {sets[group_of.get(content, content)] for content in pair}

    allowed, barred = [], [ends(pair) for pair in apart]
    for join in kept:
        if len(both := ends(join[:2])) == 2 and both in barred:
            continue
        allowed.append(join)
        if len(both) == 2 and sets.merge(*both) and any(both & pair for pair in barred):
            barred = [ends(pair) for pair in apart]
    return allowed


def with_groups(images: pd.DataFrame, joins: Sequence[Join] = ()) -> pd.DataFrame:
    """Add `group`, `group_keys` and `joined_by`: images that share a key or a join are one group.

    An image's keys include the contents that it is joined to, so it inherits the past of a copy
    that has been deleted. `joined_by` is the least sure evidence that its group needs.
    `lesion` and `patient` are added for counting: without an id, joined pictures are one lesion.
    """
    import pandas as pd
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    contents, partners = images["content"].tolist(), defaultdict(list)
    for join in joins:
        partners[join.first].append(join.second)
        partners[join.second].append(join.first)
    ids = [
        (group_key(f"base:{_base_id(image)}"), *map(group_key, links))
        for image, links in zip(images["image"], images["links"], strict=True)
    ]
    evidence: dict[str, list[tuple[object, object]]] = {
        "ids": [(row, key) for row, keys in enumerate(ids) for key in keys],
        "copies": [*enumerate(contents), *(join[:2] for join in joins if join.kind == "copy")],
        "likeness": [join[:2] for join in joins if join.kind != "copy"],
    }
    ends = [*range(len(ids)), *(end for pairs in evidence.values() for p in pairs for end in p)]
    nodes, distinct = pd.factorize(np.array(ends, object))
    edges, used = nodes[len(ids) :].reshape(-1, 2), 0
    components = pd.Series(np.arange(len(ids)))
    joined_by = np.where(images["links"].map(len) > 0, "ids", "nothing").astype(object)

    def connected(edges: np.ndarray) -> np.ndarray:
        graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(len(distinct),) * 2)
        return connected_components(graph, directed=False)[1][: len(ids)]

    for name, pairs in evidence.items():
        larger = connected(edges[: (used := used + len(pairs))])
        joined_by[components.groupby(larger).transform("nunique") > 1] = name
        components = pd.Series(larger)
    names: dict[int, str] = {}
    for content, component in sorted(zip(contents, components, strict=True)):
        names.setdefault(component, content[:16])
    return images.assign(
        group=[names[component] for component in components],
        group_keys=[
            (c, *keys, *partners.get(c, ())) for c, keys in zip(contents, ids, strict=True)
        ],
        joined_by=joined_by,
        lesion=[
            _id_of(links, "lesion") or f"pictures:{number}"
            for links, number in zip(
                images["links"], connected(edges[len(evidence["ids"]) :]), strict=True
            )
        ],
        patient=[_id_of(links, "patient") for links in images["links"]],
    )


def count(rows: pd.DataFrame) -> dict[str, Any]:
    """The images, lesions, patients and groups. Patients are None if no row has a patient id."""
    return {
        "images": len(rows),
        "lesions": rows["lesion"].nunique(),
        "patients": len(set(rows["patient"]) - {""}) or None,
        "groups": rows["group"].nunique(),
    }


def count_groups(rows: pd.DataFrame) -> dict[str, int]:
    """How many groups rest on each kind of evidence."""
    counts = Counter(rows.drop_duplicates("group")["joined_by"])
    return {name: counts[name] for name in ("ids", "copies", "likeness", "nothing")}


def copies_of(contents: Iterable[str], joins: Iterable[Join]) -> set[str]:
    """These contents, and all that are the same photographs."""
    found, copies = set(contents), [set(join[:2]) for join in joins if join.kind == "copy"]
    while more := {c for pair in copies if pair & found for c in pair} - found:
        found |= more
    return found


class Grouping(NamedTuple):
    """What the groups rest on: ids, estimates from the pictures, or some of each."""

    grouped_by: Literal["lesion", "picture", "mixed"]
    without_lesion_id: int

    @classmethod
    def of(cls, images: pd.DataFrame) -> Grouping:
        without = int((images["links"].map(len) == 0).sum())
        return cls(
            "picture" if without == len(images) else "mixed" if without else "lesion", without
        )


class SplitLedger:
    """The role that each group key has had. It outlives deleted images, so that a later picture of
    a training lesion still trains."""

    def __init__(self, workspace: Workspace, settings: Split | str) -> None:
        name = settings if isinstance(settings, str) else key_of(settings)
        self._document = workspace.state(f"splits/{name}", "parquet", replicated=True)
        self.roles: dict[str, str] = {}
        for data in self._document.versions():
            for key, role in zip(*from_parquet(data).to_pydict().values(), strict=True):
                self.roles[key] = min(role, self.roles.get(key, role), key=ROLES.index)

    def record(self, split: pd.DataFrame) -> None:
        pairs = zip(split["group_keys"], split["role"], strict=True)
        roles = self.roles | {key: role for keys, role in pairs for key in keys}
        if roles != self.roles:
            self.roles = roles
            table = pa.table({"tie": list(roles), "role": list(roles.values())})
            self._document.replace(to_parquet(table))


def ever_fitted(workspace: Workspace) -> set[str]:
    """The group keys that have trained or validated, under any settings of the split."""
    ledgers = (SplitLedger(workspace, name) for name in (workspace / "state/splits").names())
    return {key for ledger in ledgers for key, role in ledger.roles.items() if role != "test"}


def assign_roles(rows: pd.DataFrame, settings: Split, earlier: Mapping[str, str]) -> list[str]:
    """The role of each row, stratified by class. A group keeps any role that it had `earlier`.

    `rows` has the columns image, label, group, group_keys and split, which is the user's own.
    """
    given: dict[str, str] = {}
    for group, role in zip(rows["group"], rows["split"], strict=True):
        if role:
            given[group] = min(role, given.get(group, role), key=ROLES.index)
    sizes = Counter(rows["label"])
    strata: dict[str, str] = {}
    previous: dict[str, str] = {}
    for group, label, keys in zip(rows["group"], rows["label"], rows["group_keys"], strict=True):
        strata[group] = min(label, strata.get(group, label), key=lambda name: (sizes[name], name))
        for role in filter(None, map(earlier.get, keys)):
            previous[group] = min(role, previous.get(group, role), key=ROLES.index)
    shares = {"train": 1 - settings.test - settings.validation, "test": settings.test}
    shares["validation"] = settings.validation
    # The user's training groups lend lesions to whichever other role the user has not filled.
    filled = set(given.values()) - {"train"}
    lendable = [role for role in shares if role not in filled]
    roles = {group: role for group, role in given.items() if role != "train"}
    for group, role in previous.items():
        if group not in roles:
            roles[group] = role if group not in given or role in lendable else "train"
    if "test" in filled:
        del shares["test"]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for group, role in roles.items():
        counts[strata[group]][role] += 1
    new = strata.keys() - roles.keys()
    for group in sorted(new, key=lambda name: checksum(f"{settings.seed}:{name}".encode())):
        count = counts[strata[group]]
        allowed = lendable if group in given else list(shares)
        total = (sum(count[role] for role in shares) + 1) / sum(shares.values())
        behind = max(allowed, key=lambda role: shares[role] * total - count[role])
        roles[group] = next((role for role in allowed if not count[role]), behind)
        count[roles[group]] += 1
    return [roles[group] for group in rows["group"]]


def check_split(images: pd.DataFrame, stated: pd.Series) -> None:
    """Refuse a split of the `stated` rows that their ids, names or files contradict."""
    if not (images["split"][stated] != "").any():
        return
    rows, first, clashes = with_groups(images)[stated], dict[str, tuple[str, str]](), []
    for group, image, role in zip(rows["group"], rows["image"], rows["split"], strict=True):
        if role and (other := first.setdefault(group, (role, image)))[0] != role:
            clashes.append(f"{other[1]} ({other[0]}) and {image} ({role})")
    if clashes:
        more = f"; and {len(clashes) - 5} more" if len(clashes) > 5 else ""
        raise LesionError(
            "Your split puts the same lesion, patient or picture on two sides, which would "
            f"inflate every figure: {'; '.join(clashes[:5])}{more}. Give each pair one split."
        )


def gave_way(split: pd.DataFrame) -> pd.Series:
    """For each row, whether a picture on another side drew it from where the user held it out."""
    return split["split"].isin(ROLES[1:]) & (split["split"] != split["role"])


@dataclass(frozen=True)
class Seen:
    """What a model or a network was fitted on: group keys and pictures, by role."""

    keys: Mapping[str, Collection[str]]
    fingerprints: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def groups(cls, split: pd.DataFrame) -> Seen:
        """Every group key of a split's training and validation rows."""
        return cls(_by_role(split, split["group_keys"]))

    @classmethod
    def lesion_ids(cls, split: pd.DataFrame) -> Seen:
        return cls(_by_role(split, (_keys_of(links, "lesion") for links in split["links"])))

    @classmethod
    def pictures(
        cls, split: pd.DataFrame, fingerprints: Fingerprints, earlier: Iterable[str] = ()
    ) -> Seen:
        """Only what no id can be guessed from. `earlier` are contents that its networks trained
        on, which may since have been deleted."""
        keys = _by_role(split, ((content,) for content in split["content"]))
        keys["train"] = sorted({*keys["train"], *(set(earlier) - set(split["content"]))})
        known = {role: [fingerprints[c] for c in keys[role] if c in fingerprints] for role in keys}
        return cls(keys, {role: as_array(prints) for role, prints in known.items()})

    def has_seen(
        self,
        contents: Sequence[str],
        links: Iterable[Iterable[str]] | None = None,
        fingerprints: Sequence[bytes] = (),
        roles: Sequence[str] = FITTING_ROLES,
    ) -> np.ndarray:
        """For each image, whether its bytes, its lesion id or its picture was seen."""
        known = {key for role in roles for key in self.keys[role]}
        seen = np.array([content in known for content in contents], bool)
        if links is not None:
            seen |= np.array([not known.isdisjoint(_keys_of(ids, "lesion")) for ids in links], bool)
        if len(fingerprints):
            prints = [as_array(list(fingerprints)), *(self.fingerprints[role] for role in roles)]
            first, second = near_pairs(np.concatenate(prints), len(seen)).T
            seen[first[(first < len(seen)) & (second >= len(seen))]] = True
        return seen

    def has_seen_group(
        self,
        rows: pd.DataFrame,
        roles: Sequence[str] = FITTING_ROLES,
        ledger: SplitLedger | None = None,
        refit: bool = False,
        fingerprints: Sequence[bytes] = (),
    ) -> np.ndarray:
        """For each row, whether any image of its group was seen.

        A ledger knows patients too. A `refit` model has also seen those that it lists as test.
        The rows' `fingerprints` stand in where their joins to the seen pictures are not known.
        """
        seen = self.has_seen(rows["content"].tolist(), rows["links"], fingerprints, roles)
        known = {key for role in roles for key in self.keys[role]}
        seen |= [not known.isdisjoint(keys) for keys in rows["group_keys"]]
        if ledger:
            patients = (_keys_of(links, "patient") for links in rows["links"])
            fitted = ROLES if refit else roles
            seen |= [any(ledger.roles.get(key) in fitted for key in keys) for keys in patients]
        return rows["group"].isin(rows["group"][seen]).to_numpy()

    def leaks_into(self, split: pd.DataFrame) -> bool:
        """Whether something that was seen is now held out, as a user's own split can make it."""
        trained = set(self.keys["train"])
        barred = {"validation": trained, "test": trained.union(self.keys["validation"])}
        pairs = zip(split["role"], split["group_keys"], strict=True)
        return any(role in barred and not barred[role].isdisjoint(keys) for role, keys in pairs)


def _by_role(split: pd.DataFrame, keys: Iterable[Iterable[str]]) -> dict[str, list[str]]:
    found = defaultdict[str, set[str]](set)
    for role, row in zip(split["role"], keys, strict=True):
        found[role].update(row)
    return {role: sorted(found[role]) for role in FITTING_ROLES}


def _id_of(links: Iterable[str], kind: str) -> str:
    """Of an id's spellings, the one without leading zeros."""
    return min((link for link in links if link.startswith(f"{kind}:")), key=len, default="")


def _keys_of(links: Iterable[str], kind: str) -> list[str]:
    return [group_key(link) for link in links if link.startswith(f"{kind}:")]


def _base_id(image: str) -> str:
    key = match_key(image)
    isic = _ISIC_ID.search(key.rsplit("/", 1)[-1])
    return isic[0] if isic else _ROBOFLOW.sub(r"\1", key)
