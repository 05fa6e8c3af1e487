"""Everything that shapes a stored result. Each spec's key names its set in the store."""

from functools import cached_property

from lesion_core.imaging.settings import Imaging, Segmentation
from lesion_core.recipes.base import Section
from lesion_core.recipes.schema import Pooling, Precision, View
from lesion_core.store.keys import key_of

# Raise a stage's version whenever its output changes.
DECODE_VERSION = 1
OUTLINE_VERSION = 1
ENCODE_VERSIONS = {"float32": 1, "bfloat16": 1, "int8": 2}

FACTS = f"facts-{key_of(DECODE_VERSION)}"
FAILURES = f"failures-{key_of(DECODE_VERSION)}"


class Weights(Section):
    architecture: str
    checksum: str


class Encoder(Section):
    weights: Weights
    size: tuple[int, int]
    pooling: Pooling = "last"
    precision: Precision = "float32"

    @cached_property
    def key(self) -> str:
        return key_of(ENCODE_VERSIONS[self.precision], self)


class OutlineSpec(Section):
    size: int
    segmentation: Segmentation
    edges: Encoder | None = None

    @cached_property
    def key(self) -> str:
        settings = self.segmentation.model_dump(mode="json", exclude={"edge_epochs"})
        versions = DECODE_VERSION, OUTLINE_VERSION
        return f"outlines-{key_of(versions, self.size, settings, self.edges)}"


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

    @cached_property
    def key(self) -> str:
        return f"features-{key_of(self.view.key, self.encoder.key, self.flips)}"


class Extraction(Section):
    """What one pass over the images can compute."""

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
