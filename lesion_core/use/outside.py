"""Grouping outside images with each other, and with those that a model has seen."""

from typing import Any

import numpy as np
import pandas as pd

from lesion_core.catalog.identity import SplitLedger, joins_in_force, with_groups
from lesion_core.catalog.pairing import search
from lesion_core.encoders.spec import FACTS, SKETCHES
from lesion_core.store.results import ResultSet
from lesion_core.store.setup import StoredSetup
from lesion_core.use.grouping import gallery_of, likeness_key
from lesion_core.use.model import Model


class Outside:
    """A model keeps only fingerprints, so the sketches of its pictures come from its workspace.

    `results` is for the caller to fill: the outside images' results, by key and content.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.features = model, likeness_key(model.extraction.features)
        self.results: dict[str, dict[str, Any]] = {
            key: {} for key in (FACTS, SKETCHES, self.features) if key
        }
        self.caveat = ""

    def grouped(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows with their groups, and whether the model has seen each one's group."""
        model, workspace, new = self.model, self.model.workspace, self.results[FACTS]
        known = {key for keys in model.seen.keys.values() for key in keys}
        facts, apart, ledger = {}, [], None
        if workspace:
            stored = ResultSet(workspace.results(FACTS)).by_content()
            facts = {content: stored[content] for content in known & stored.keys()}
            apart, ledger = (
                StoredSetup(workspace).value.apart,
                SplitLedger(workspace, model.card.split),
            )
        gallery = gallery_of(workspace, facts | new, self.features, self.results)
        joins = [join for _, found in search(gallery, new.keys() - known) for join in found]
        rows = with_groups(rows, joins_in_force(rows, joins, apart))
        sketched = set(np.compress(gallery.sketches["shape"].any(1), gallery.contents)) & known
        fingerprints = []
        if lacking := sum(map(len, model.seen.fingerprints.values())) > len(sketched):
            fingerprints = [new[content]["fingerprint"] for content in rows["content"]]
        if lacking and not sketched - new.keys():
            self.caveat = (
                "Flipped, turned or cropped copies of its training images could not be recognised"
                + (": `lesion run` once." if workspace else " without the model's workspace.")
            )
        refit = bool(model.card.refit_of)
        return rows, model.seen.has_seen_group(
            rows, ledger=ledger, refit=refit, fingerprints=fingerprints
        )
