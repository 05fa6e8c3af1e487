"""A saved model: a folder of JSON, arrays and weights, which cannot run code when it is loaded."""

import json
import posixpath
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from lesion_core.catalog.identity import Seen
from lesion_core.encoders.loading import require_weights
from lesion_core.errors import LesionError, UnusableModel
from lesion_core.imaging.quality import LEAST_DETAIL
from lesion_core.learning.decision import DecisionRule
from lesion_core.learning.fitted import FittedSystem, Input
from lesion_core.learning.novelty import Novelty
from lesion_core.learning.referral import too_few_to_refer
from lesion_core.store.checksummed import Document, is_intact, write_checksummed
from lesion_core.store.folder import Folder
from lesion_core.store.history import History
from lesion_core.store.keys import key_of
from lesion_core.store.layout import CARD, MARKER
from lesion_core.store.locations import Location, exists
from lesion_core.store.packing import unpack
from lesion_core.store.record import Record, stored_as
from lesion_core.store.workspace import FORMAT, Workspace
from lesion_core.use.card import Card, read_card


class SeenPictures(Record):
    contents: np.ndarray = stored_as("ties")
    fingerprints: np.ndarray = stored_as("prints")


class Parameters(Record):
    members: list[FittedSystem]
    rule: DecisionRule
    novelty: Novelty
    seen: dict[str, SeenPictures]  # by role
    least_detail: float = LEAST_DETAIL


class Model:
    """A trained model, read from its folder.

    Parameters
    ----------
    location
        A model's folder, or a workspace for its current model.

    Attributes
    ----------
    id : str
        Its name in the workspace.
    classes : list of str
        In the order of its probabilities.
    referred_classes : list of str
        The classes that it refers: by default, all that are not known to be benign.
    card : Card
        The content of `model.json`: `system`, `balanced_accuracy`, `provenance` and more.

    Examples
    --------
    >>> model = lesionflow.Model("study")
    >>> model.classes, model.card.balanced_accuracy.value
    >>> lesionflow.predict("new-images", model)
    """

    def __init__(self, location: Location) -> None:
        self.folder = Folder(location)
        if self.folder.exists(MARKER):
            self.folder = Folder(History(Workspace(location)).current_folder().url)
        for _ in range(2):  # it may be saved again between the two reads
            name = (card := read_card(self.folder)).parameters
            if data := self.folder.read_many([name]).get(name, b""):
                break
        if not is_intact(name, data):
            raise LesionError(
                f"{self.folder.url_of(name)} is missing or damaged. Restore it, or run "
                "`lesion verify` and train again."
            )
        stored = unpack(data)
        # Format 1 referred fewer classes. Its thresholds still serve: more classes only add risk.
        stored["rule"].setdefault("referred", list(map(card.classes.index, card.referred_classes)))
        self.card, self.parameters = card, Parameters.model_validate(stored)
        self.id, self.classes, self.referred_classes = card.id, card.classes, card.referred_classes
        self.rule, self.extraction = self.parameters.rule, card.extraction
        specs = self.extraction.features
        self.keys = {old: spec.key for old, spec in zip(card.keys, specs, strict=True)}

    def __repr__(self) -> str:
        return f"Model({self.folder.url!r})"

    @cached_property
    def workspace(self) -> Workspace | None:
        """The workspace that its folder lies in, if any."""
        top, name = posixpath.split(posixpath.dirname(self.folder.url))
        return Workspace(top) if name == "models" and exists(f"{top}/{MARKER}") else None

    @cached_property
    def lesion_ids(self) -> dict[str, list[str]] | None:
        """The hashes of the lesion ids that it has seen, by role. None outside its workspace."""
        if self.card.format == 1:  # it holds them among the images' hashes
            return {}
        return _ids_document(self.workspace, self.id).latest() if self.workspace else None

    @cached_property
    def seen(self) -> Seen:
        """The pictures and lesion ids that it was trained or chosen on."""
        pictures, ids = self.parameters.seen, self.lesion_ids or {}
        return Seen(
            {
                role: pictures[role].contents.astype(str).tolist() + ids.get(role, [])
                for role in pictures
            },
            {role: pictures[role].fingerprints for role in pictures},
        )

    @property
    def notes(self) -> list[str]:
        """What a reader of its answers must know."""
        sensitivity = self.card.provenance.recipe["refer"]["sensitivity"]
        return [too_few_to_refer(sensitivity)] * self.rule.lacks_threshold

    def require_whole_networks(self) -> None:
        """Refuse a model whose encoders lack weights, as those of version 0.1 can."""
        if self.card.provenance.versions["lesionflow"] == "0.1.0":
            try:
                require_weights(self.extraction.encoders, [self.folder.url])
            except LesionError as error:
                raise UnusableModel(f"The model {self.id} cannot be used. {error}") from error

    def scores(self, features: Mapping[str, Any]) -> np.ndarray:
        """The uncalibrated score of each class. `features` has rows for each of its keys."""
        inputs = {i.id: i for m in self.parameters.members for s in m.steps for i in s.inputs}

        @cache  # members share their inputs
        def reduced(name: str) -> np.ndarray:
            source: Input = inputs[name]
            return source.reducer.transform(np.asarray(features[self.keys[source.features]]))

        members = self.parameters.members
        return np.sum([m.weight * m.scores(lambda source: reduced(source.id)) for m in members], 0)

    def novelty(self, features: Mapping[str, Any]) -> np.ndarray:
        """How unlike the training images each row is, from 0 to 1."""
        return self.parameters.novelty.score(np.asarray(features[self.extraction.features[0].key]))


def save_model(
    workspace: Workspace, name: str, card: Card, parameters: Parameters, lesion_ids: Seen | None
) -> None:
    """Save a model in the workspace. Ids can be guessed from hashes, so those stay outside it.

    New files are written beside any old ones, and the card is switched to them in one step. So the
    folder is a whole model at every moment, or else has no card and is none.
    """
    folder = workspace.models / name
    if lesion_ids is not None:
        document = _ids_document(workspace, card.id)
        document.versions()
        document.replace_json(lesion_ids.keys)
    for file in card.weights_files.intersection(workspace.weights.names()) - set(folder.names()):
        folder.share(workspace.weights, file)
    stored = write_checksummed(folder, "parameters", "npz", parameters.to_bytes())
    fields = card.replace(format=FORMAT, parameters=stored).model_dump(mode="json")
    folder.write(CARD, json.dumps(fields | {"checksum": key_of(fields)}, indent=1).encode())
    for file in set(folder.names()) - {CARD, stored, *card.weights_files}:
        folder.remove(file)


def detail_limit(facts: Iterable[Mapping[str, Any]]) -> float:
    """The least detail that a model can judge, from the facts of its training images. It is lower
    only for a model that trained on thumbnails."""
    sides = [min(row["height"], row["width"]) for row in facts]
    return min(LEAST_DETAIL, 0.75 * float(np.median(sides))) if sides else LEAST_DETAIL


def _ids_document(workspace: Workspace, model: str) -> Document:
    return workspace.state(f"seen/{model}", replicated=True)
