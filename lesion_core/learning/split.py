"""Giving each group of images a role, for good."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import pandas as pd
import pyarrow as pa

from lesion_core.errors import LesionError
from lesion_core.recipes.schema import Split
from lesion_core.store.formats import from_parquet, to_parquet
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.workspace import Workspace

ROLES = ("train", "validation", "test")  # when two groups merge, the earlier role wins


class Ledger:
    """The role that each hashed image, lesion and patient has had. It outlives deleted images, so
    a later picture of a training lesion still trains."""

    def __init__(self, workspace: Workspace, settings: Split) -> None:
        self.document = workspace.state(f"splits/{key_of(settings)}", "parquet", replicated=True)
        self.roles: dict[str, str] = {}
        for data in self.document.versions():
            for tie, role in zip(*from_parquet(data).to_pydict().values(), strict=True):
                self.roles[tie] = min(role, self.roles.get(tie, role), key=ROLES.index)

    def record(self, rows: pd.DataFrame) -> None:
        pairs = zip(rows["ties"], rows["role"], strict=True)
        roles = self.roles | {tie: role for ties, role in pairs for tie in ties}
        if roles != self.roles:
            self.roles = roles
            table = pa.table({"tie": list(roles), "role": list(roles.values())})
            self.document.replace(to_parquet(table))


def assign_roles(rows: pd.DataFrame, settings: Split, earlier: Mapping[str, str]) -> list[str]:
    """The role of each row (with image, label, group, ties and split), stratified by class."""
    given = given_roles(rows)
    sizes = Counter(rows["label"])
    strata: dict[str, str] = {}
    had: dict[str, str] = {}
    for group, label, ties in zip(rows["group"], rows["label"], rows["ties"], strict=True):
        strata[group] = min(label, strata.get(group, label), key=lambda name: (sizes[name], name))
        for role in filter(None, map(earlier.get, ties)):
            had[group] = min(role, had.get(group, role), key=ROLES.index)
    shares = {"train": 1 - settings.test - settings.validation, "test": settings.test}
    shares["validation"] = settings.validation
    # The user's training groups lend lesions to whichever other role the user has not filled.
    filled = set(given.values()) - {"train"}
    lendable = [role for role in shares if role not in filled]
    roles = {group: role for group, role in given.items() if role != "train"}
    for group, role in had.items():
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


def given_roles(rows: pd.DataFrame) -> dict[str, str]:
    """The user's own split, by group."""
    first: dict[str, tuple[str, str]] = {}
    clashes = []
    for group, image, role in zip(rows["group"], rows["image"], rows["split"], strict=True):
        if role and (other := first.setdefault(group, (role, image)))[0] != role:
            clashes.append(f"{other[1]} ({other[0]}) and {image} ({role})")
    if clashes:
        more = f"; and {len(clashes) - 5} more" if len(clashes) > 5 else ""
        raise LesionError(
            "Your split puts the same lesion, patient or picture on two sides, which would "
            f"inflate every figure: {'; '.join(clashes[:5])}{more}. Give each pair one split."
        )
    return {group: role for group, (role, _) in first.items()}
