"""A model's card, `model.json`: what it is, and how it was made."""

from typing import Any

from lesion_core.encoders.spec import Extraction
from lesion_core.errors import LesionError
from lesion_core.evaluation.results import Estimate
from lesion_core.learning.referral import referred_classes
from lesion_core.recipes.schema import Refer, Split
from lesion_core.store.folder import Folder
from lesion_core.store.keys import key_of
from lesion_core.store.layout import CARD
from lesion_core.store.record import Record
from lesion_core.store.weights import Weights, file_name
from lesion_core.store.workspace import FORMAT, read_versioned


class Provenance(Record):
    """The hash of the data, and the recipe, weights and versions. It holds no path."""

    data: str
    recipe: dict[str, Any]
    weights: dict[str, list[Weights]]
    versions: dict[str, str]


class Card(Record):
    """The content of `model.json`."""

    format: int = FORMAT
    id: str
    created: str
    system: str
    classes: list[str]
    labels: list[list[str]]  # those that each class gathers
    referred_classes: list[str]
    balanced_accuracy: Estimate
    refit_of: str | None
    grouped_by: str
    without_lesion_id: int
    extraction: Extraction
    keys: list[str]  # of the features in training; later versions may derive others
    provenance: Provenance
    uses: list[str]  # the stored results and fits that `gc` keeps for it
    parameters: str = ""  # the name of their file

    @property
    def labels_of(self) -> dict[str, list[str]]:
        return dict(zip(self.classes, self.labels, strict=True))

    @property
    def split(self) -> Split:
        return Split(**self.provenance.recipe["split"])

    @property
    def weights_files(self) -> set[str]:
        return {file_name(encoder.weights) for encoder in self.extraction.encoders}


def read_card(folder: Folder) -> Card:
    card = read_versioned(folder, CARD, "model")
    if card.pop("checksum", None) != key_of(card):
        raise LesionError(f"{folder.url_of(CARD)} is damaged or was edited. Restore or retrain it.")
    if card["format"] == 1:
        labels = dict(zip(card["classes"], card["labels"], strict=True))
        settings = Refer(**card["provenance"]["recipe"]["refer"])
        card["referred_classes"] = referred_classes(card["classes"], labels, settings)
    return Card.model_validate(card)
