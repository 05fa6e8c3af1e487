"""A saved model: a folder of JSON, arrays and weights, which cannot run code when it is loaded."""

import json
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lesion_core.catalog.fingerprint import as_array, near_pairs
from lesion_core.encoders.loading import require_weights
from lesion_core.encoders.spec import Extraction
from lesion_core.errors import LesionError, UnusableModel
from lesion_core.imaging.quality import LEAST_DETAIL
from lesion_core.learning.inference import Fitted, class_scores, reduce, step_scores
from lesion_core.learning.novelty import unfamiliarity
from lesion_core.learning.referral import referred_classes
from lesion_core.store.checksummed import Document, is_intact, write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.keys import key_of
from lesion_core.store.layout import MARKER
from lesion_core.store.locations import Location, exists
from lesion_core.store.packing import pack, unpack
from lesion_core.store.weights import file_name
from lesion_core.store.workspace import FORMAT, Workspace, read_versioned

CARD = "model.json"
Values = Mapping[str, Any]  # rows of features, by key


def read_card(folder: Folder) -> dict[str, Any]:
    card = read_versioned(folder, CARD, "model")
    if card.pop("checksum", None) != key_of(card):
        raise LesionError(f"{folder.url_of(CARD)} is damaged or was edited. Restore or retrain it.")
    return card


def save_model(
    workspace: Workspace,
    name: str,
    card: dict[str, Any],
    parameters: Fitted,
    ids: Mapping[str, np.ndarray] | None,
) -> None:
    """`ids` are the hashes of the lesion ids that shaped it, by role. Those can be guessed, so they
    stay in the workspace.

    New files are written beside any old ones, and the card is switched to them in one step. So the
    folder is a whole model at every moment, or else has no card and is none.
    """
    folder = workspace.models / name
    card = {key: value for key, value in card.items() if key not in ("format", "parameters")}
    if ids is not None:
        document = _ids_document(workspace, card["id"])
        document.versions()
        document.replace_json({role: own.astype(str).tolist() for role, own in ids.items()})
    encoders = Extraction.model_validate(card["extraction"]).encoders
    weights = {file_name(encoder.weights) for encoder in encoders}
    for own in weights - set(folder.names()):
        folder.share(workspace.weights, own)
    stored = write_checksummed(folder, "parameters", "npz", pack(parameters))
    card = json.loads(json.dumps({"format": FORMAT, **card, "parameters": stored}))
    folder.write(CARD, json.dumps(card | {"checksum": key_of(card)}, indent=1).encode())
    for own in set(folder.names()) - {CARD, stored, *weights}:
        folder.remove(own)


def detail_limit(facts: Iterable[Mapping[str, Any]]) -> float:
    """The least detail that a model can judge, from the facts of its training images. It is lower
    only for a model that trained on thumbnails."""
    sides = [min(own["height"], own["width"]) for own in facts]
    return min(LEAST_DETAIL, 0.75 * float(np.median(sides))) if sides else LEAST_DETAIL


def _ids_document(workspace: Workspace, model: str) -> Document:
    return workspace.state(f"seen/{model}", replicated=True)


def _from_format_1(card: dict[str, Any], parameters: Fitted) -> None:
    """Format 1 referred only known malignancies. Its thresholds still serve: more classes can only
    raise the risk. Without any, everything is referred."""
    classes, rule = card["classes"], parameters["rule"]
    labels = dict(zip(classes, card["labels"], strict=True))
    named = card["provenance"]["recipe"]["refer"]["classes"]
    card["referred_classes"] = referred_classes(classes, labels, named)
    rule["referred"] = list(map(classes.index, card["referred_classes"]))
    rule.pop("malignant", None)
    rule.setdefault("thresholds", [0.0, 0.0])
    parameters["least_detail"] = LEAST_DETAIL


class Model:
    def __init__(self, location: Location) -> None:
        self.folder = Folder(location)
        for _ in range(2):  # it may be saved again between the two reads
            self.card = read_card(self.folder)
            name = self.card["parameters"]
            if data := self.folder.read_many([name]).get(name, b""):
                break
        if not is_intact(name, data):
            raise LesionError(
                f"{self.folder.url_of(name)} is missing or damaged. Restore it, or run "
                "`lesion verify` and train again."
            )
        self.parameters = unpack(data)
        if self.card["format"] == 1:
            _from_format_1(self.card, self.parameters)
        self.id: str = self.card["id"]
        self.classes: list[str] = self.card["classes"]
        self.rule: Fitted = self.parameters["rule"]
        self.extraction = Extraction.model_validate(self.card["extraction"])
        # The keys that the features had in training, which later versions may derive otherwise.
        self.keys = dict(
            zip(self.card["keys"], (spec.key for spec in self.extraction.features), strict=True)
        )

    @cached_property
    def ids(self) -> dict[str, list[str]] | None:
        """The hashes of the lesion ids that shaped it, by role. Its workspace keeps them, so a copy
        of the model has None."""
        if self.card["format"] == 1:  # it holds them among the images' hashes
            return {role: [] for role in self.parameters["seen"]}
        return _ids_document(self.workspace, self.id).latest() if self.workspace else None

    @cached_property
    def workspace(self) -> Workspace | None:
        """The one that its folder lies in."""
        models = posixpath.dirname(self.folder.url)
        top, name = posixpath.split(models)
        return Workspace(top) if name == "models" and exists(f"{top}/{MARKER}") else None

    def require_whole_networks(self) -> None:
        """Version 0.1 also trained on networks whose weights had not loaded."""
        if self.card["provenance"]["versions"]["lesionflow"] == "0.1.0":
            try:
                require_weights(self.extraction.encoders, [self.folder.url])
            except LesionError as error:
                raise UnusableModel(f"The model {self.id} cannot be used. {error}") from error

    def own_files(self) -> list[str]:
        weights = (file_name(encoder.weights) for encoder in self.extraction.encoders)
        return [CARD, self.card["parameters"], *weights]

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
        """For each image, whether one of its hashes or its picture went into this model.

        An image's first hash is that of its content, and any others are of its lesion ids.
        """
        known = [self.parameters["seen"][role] for role in roles]
        hashes = {tie for part in known for tie in part["ties"].tolist()}
        if any(own[1:] for own in ties) and self.ids:
            hashes |= {tie.encode() for role in roles for tie in self.ids[role]}
        seen = np.array([any(tie.encode() in hashes for tie in own) for own in ties], bool)
        if len(fingerprints):
            prints = np.concatenate([as_array(list(fingerprints)), *(p["prints"] for p in known)])
            first, second = near_pairs(prints, len(seen)).T
            seen[first[(first < len(seen)) & (second >= len(seen))]] = True
        return seen
