"""A saved model: a folder of JSON, arrays and weights, which cannot run code when it is loaded."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lesion_core.catalog.fingerprint import as_array, near_pairs
from lesion_core.encoders.spec import Extraction
from lesion_core.encoders.weights import file_name
from lesion_core.errors import LesionError
from lesion_core.learning.inference import Fitted, class_scores, reduce, step_scores
from lesion_core.learning.novelty import unfamiliarity
from lesion_core.store.folder import Folder, Location
from lesion_core.store.keys import key_of
from lesion_core.store.packing import pack, unpack
from lesion_core.store.sealed import is_intact, seal
from lesion_core.store.workspace import FORMAT, read_versioned

CARD = "model.json"
Values = Mapping[str, Any]  # rows of features, by key


def read_card(folder: Folder) -> dict[str, Any]:
    card = read_versioned(folder, CARD, "model")
    if card.pop("checksum", None) != key_of(card):
        raise LesionError(f"{folder.url_of(CARD)} is damaged or was edited. Restore or retrain it.")
    return card


def save_model(folder: Folder, card: dict[str, Any], parameters: Fitted, weights: Folder) -> None:
    """The card is written last: without it, the folder is not a model."""
    folder.remove()
    for encoder in Extraction.model_validate(card["extraction"]).encoders:
        if not folder.exists(file_name(encoder.weights)):
            folder.share(weights, file_name(encoder.weights))
    card = {
        "format": FORMAT,
        **card,
        "parameters": seal(folder, "parameters", "npz", pack(parameters)),
    }
    card = json.loads(json.dumps(card))
    folder.write(CARD, json.dumps(card | {"checksum": key_of(card)}, indent=1).encode())


class Model:
    def __init__(self, location: Location) -> None:
        self.folder = Folder(location)
        self.card = read_card(self.folder)
        name = self.card["parameters"]
        data = self.folder.read_many([name]).get(name, b"")
        if not is_intact(name, data):
            raise LesionError(
                f"{self.folder.url_of(name)} is missing or damaged. Restore it, or run "
                "`lesion verify` and train again."
            )
        self.parameters = unpack(data)
        self.id: str = self.card["id"]
        self.classes: list[str] = self.card["classes"]
        self.rule: Fitted = self.parameters["rule"]
        self.extraction = Extraction.model_validate(self.card["extraction"])
        # The keys that the features had in training, which later versions may derive otherwise.
        self.keys = dict(
            zip(self.card["keys"], (spec.key for spec in self.extraction.features), strict=True)
        )

    def scores(self, values: Values) -> np.ndarray:
        reduced: dict[str, np.ndarray] = {}

        def read(part: Fitted) -> np.ndarray:
            if part["id"] not in reduced:
                rows = np.asarray(values[self.keys[part["key"]]])
                reduced[part["id"]] = reduce(part["reducer"], rows)
            return reduced[part["id"]]

        members = self.parameters["members"]
        own = [
            m["weight"] * class_scores(m["steps"], step_scores(m["steps"], read)) for m in members
        ]
        return np.sum(own, axis=0)

    def unfamiliarity(self, values: Values) -> np.ndarray:
        rows = np.asarray(values[self.extraction.features[0].key])
        return unfamiliarity(self.parameters["novelty"], rows)

    def has_seen(
        self,
        ties: Sequence[Sequence[str]],
        fingerprints: Sequence[bytes] = (),
        roles: Sequence[str] = ("train", "validation"),
    ) -> np.ndarray:
        """For each image, whether one of its hashes or its picture went into this model."""
        known = [self.parameters["seen"][role] for role in roles]
        hashes = {tie for part in known for tie in part["ties"].tolist()}
        seen = np.array([any(tie.encode() in hashes for tie in own) for own in ties], bool)
        if len(fingerprints):
            prints = np.concatenate([as_array(list(fingerprints)), *(p["prints"] for p in known)])
            first, second = near_pairs(prints, len(seen)).T
            seen[first[(first < len(seen)) & (second >= len(seen))]] = True
        return seen
