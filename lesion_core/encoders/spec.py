"""Specs: the settings that determine a stored result. A spec's key names its result set."""

import re
from functools import cached_property
from typing import Any

from pydantic import SerializerFunctionWrapHandler, field_validator, model_serializer

from lesion_core.recipes.base import Section
from lesion_core.recipes.imaging import Imaging, Segmentation
from lesion_core.recipes.schema import Pooling, Precision, View
from lesion_core.store.keys import key_of
from lesion_core.store.weights import Weights

# Raise a stage's version whenever its output changes.
DECODE_VERSION = 1
OUTLINE_VERSION = 1
SKETCH_VERSION = 1
ENCODE_VERSIONS = {"float32": 1, "bfloat16": 1, "int8": 3}

FACTS = f"facts-{key_of(DECODE_VERSION)}"
SKETCHES = f"sketches-{key_of(DECODE_VERSION, SKETCH_VERSION)}"
FAILURES = f"failures-{key_of(DECODE_VERSION)}"


# In these families, blocks do not have the layout that the network declares. Version 0.1 assumed
# that they do, so it pooled the wrong axis, mistook the class token or found no blocks.
_MISREAD_FAMILIES = re.compile(
    "cait_|coat_|convit_|crossvit_|gcvit_|samvit_|swinv2_cr_|tiny_vit_|volo_|xcit_"
)


class Encoder(Section):
    weights: Weights
    size: tuple[int, int]
    pooling: Pooling = "last"
    precision: Precision = "float32"
    legacy_blocks: bool = False  # pool as version 0.1 did, for the models that it trained

    @property
    def was_misread(self) -> bool:
        return self.pooling == "blocks" and bool(_MISREAD_FAMILIES.match(self.weights.architecture))

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit `legacy_blocks` where it has no effect, so that existing keys do not change."""
        fields = dump(self)
        if not self.was_misread:
            fields.pop("legacy_blocks", None)
        return fields

    @cached_property
    def key(self) -> str:
        as_in_old_keys = {"legacy_blocks"} if self.legacy_blocks else None
        settings = self.model_dump(mode="json", exclude=as_in_old_keys)
        return key_of(ENCODE_VERSIONS[self.precision], settings)


class OutlineSpec(Section):
    size: int
    segmentation: Segmentation
    edges: Encoder | None = None

    @cached_property
    def key(self) -> str:
        settings = self.segmentation.model_dump(mode="json", exclude={"edge_epochs"})
        versions = DECODE_VERSION, OUTLINE_VERSION
        # The edge network's version counts from its second, so that the first keeps its keys.
        later = {ENCODE_VERSIONS[self.edges.precision]} - {1} if self.edges else ()
        return f"outlines-{key_of(versions, self.size, settings, self.edges, *later)}"


class ViewSpec(Section):
    kind: View
    enhanced: bool
    imaging: Imaging
    outline: OutlineSpec | None  # None for the whole image, which no mask changes

    @cached_property
    def key(self) -> str:
        imaging = self.imaging if self.enhanced else self.imaging.size
        return key_of(DECODE_VERSION, self.kind, imaging, self.outline and self.outline.key)


class FeatureSpec(Section):
    view: ViewSpec
    encoder: Encoder
    flips: int = 1

    @field_validator("encoder", mode="before")
    @classmethod
    def _as_stored(cls, encoder: Any) -> Any:
        """Give models of version 0.1, which lack `legacy_blocks`, the features they learned on."""
        if isinstance(encoder, dict) and "legacy_blocks" not in encoder:
            return encoder | {"legacy_blocks": Encoder(**encoder).was_misread}
        return encoder

    @cached_property
    def key(self) -> str:
        return f"features-{key_of(self.view.key, self.encoder.key, self.flips)}"


class Extraction(Section):
    """The outlines and features to compute while each image is decoded once."""

    outlines: tuple[OutlineSpec, ...] = ()
    features: tuple[FeatureSpec, ...] = ()

    @classmethod
    def of(cls, features: list[FeatureSpec], outline: OutlineSpec | None = None) -> "Extraction":
        outlines = [outline, *(spec.view.outline for spec in features)]
        return cls(
            outlines=tuple({spec.key: spec for spec in outlines if spec}.values()),
            features=tuple({spec.key: spec for spec in features}.values()),
        )

    @property
    def encoders(self) -> list[Encoder]:
        edges = [spec.edges for spec in self.outlines if spec.edges]
        return list({e.key: e for e in edges + [spec.encoder for spec in self.features]}.values())
