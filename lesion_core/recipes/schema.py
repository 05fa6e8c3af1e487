"""Every setting of a recipe, with its limits. `docs/recipes.md` explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from lesion_core.recipes.base import Section
from lesion_core.recipes.diagnoses import class_name
from lesion_core.recipes.imaging import Imaging, Segmentation

Precision = Literal["float32", "bfloat16", "int8"]
Pooling = Literal["last", "blocks", "flatten"]
View = Literal["whole", "crop", "masked"]
Side = Annotated[int, Field(ge=32, le=1024)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Names = Annotated[list[str], Field(min_length=1)]


class Reduce(Section):
    method: Literal["none", "pca", "tsne", "tsne-select"] = "none"
    size: Count = 256
    whiten: float = Field(default=0.0, ge=0, le=1)


class Features(Section):
    encoder: str
    view: View = "whole"
    enhanced: bool = False
    size: tuple[Side, Side] = (224, 224)
    pooling: Pooling = "last"
    flips: Literal[1, 2, 4] = 1
    learn: Literal["frozen", "fine-tune", "scratch"] = "frozen"
    learning_rate: Positive | None = None  # in place of the one in [training]
    reduce: Reduce = Reduce()

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: Any) -> Any:
        return (size, size) if isinstance(size, int) else size


class Logistic(Section):
    c: Positive = 2.0


class Kernel(Section):
    gamma: Positive = 0.5
    ridge: Positive = 0.5


class Forest(Section):
    trees: int = Field(default=300, ge=1, le=10_000)
    leaf: Count = 2


class Network(Section):
    hidden: list[Annotated[int, Field(ge=1, le=8192)]] = Field(default=[256], min_length=1)
    epochs: Count = 30
    batch_size: Count = 128
    learning_rate: Positive = 1e-3
    decay: float = Field(default=1.0, ge=0)


class Svm(Section):
    c: Positive = 1.0


class Neighbours(Section):
    k: Count = 15


class Classifiers(Section):
    logistic: Logistic = Logistic()
    kernel: Kernel = Kernel()
    forest: Forest = Forest()
    network: Network = Network()
    svm: Svm = Svm()
    neighbours: Neighbours = Neighbours()

    def of(self, system: "System") -> Any:
        """The settings of a system's classifier, with the system's own options on top."""
        if system.classifier not in type(self).model_fields:
            return system.options
        shared = getattr(self, system.classifier)
        return shared.model_validate(shared.model_dump() | system.options)


CLASSIFIERS = (*Classifiers.model_fields, "head", "ensemble")


class System(Section):
    name: str = ""
    classifier: str
    features: list[str] = Field(default=[])
    members: list[str] = Field(default=[])
    options: dict[str, Any] = Field(default={})
    reduce: Reduce | None = None
    published: dict[str, float] = Field(default={})

    @property
    def title(self) -> str:
        kind = self.classifier.rsplit(".", 1)[-1]
        own = self.options if self.classifier in CLASSIFIERS else {}
        options = [f"{key}={value}" for key, value in own.items()]
        return self.name or " ".join(["+".join(self.features), kind, *options]).strip()

    @field_validator("classifier")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in CLASSIFIERS and not name.startswith("sklearn."):
            raise ValueError(
                f"{name!r} is not a classifier. Allowed: {', '.join(CLASSIFIERS)}, or a "
                "scikit-learn class such as sklearn.ensemble.ExtraTreesClassifier"
            )
        return name


class Step(Section):
    name: str
    branches: dict[str, Names] = Field(min_length=2)
    components: Count | None = None
    resample: Count | None = None

    @property
    def classes(self) -> list[str]:
        return [name for branch in self.branches.values() for name in branch]


class Split(Section):
    test: Share = 0.2
    validation: Share = 0.1
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _room_to_train(self) -> Self:
        if self.test + self.validation >= 1:
            raise ValueError("test and validation must add up to less than 1")
        return self


class Balance(Section):
    method: Literal["weights", "augment", "resample"] = "weights"
    factors: dict[str, Annotated[int, Field(ge=1, le=1000)]] = Field(default={})
    max_factor: int | None = Field(default=None, ge=1, le=1000)
    max_rows: Count | None = None


class Training(Section):
    max_epochs: Count = 20
    patience: Count = 4
    batch_size: int = Field(default=32, ge=2, le=4096)
    learning_rate: Positive = 1e-4
    augment: bool = False
    freeze: float = Field(default=0.0, ge=0, lt=1)
    even: float = Field(default=0.0, ge=0, le=1)
    folds: int = Field(default=1, ge=1, le=20)
    seed: int = Field(default=0, ge=0, lt=2**31)


class Calibration(Section):
    """Which rows choose the system, and fit its probabilities and its referral threshold."""

    folds: int = Field(default=3, ge=1, le=20)
    reserve: float = Field(
        default=0.5, ge=0, lt=1
    )  # of the validation lesions, if there are no folds


class Refer(Section):
    sensitivity: Share = 0.95
    classes: list[str] = Field(default=[])
    # Left out of dumps when it is empty, so that the ids of models without it stay.
    benign: list[str] = Field(default=[], exclude_if=lambda names: not names)


class Paper(Section):
    """A publication's own protocol, run only as a comparison."""

    compare: bool = False
    split: Literal["image", "first"] = "image"
    reduce_on_all: bool = False
    resample_before_split: bool = False
    score_steps_apart: bool = False


class Recipe(Section):
    name: str = "custom"
    description: str = ""
    precision: Precision = "float32"
    segment: bool = True
    refit: bool = False
    classes: dict[str, Names] = Field(default={})
    imaging: Imaging = Imaging()
    segmentation: Segmentation = Segmentation()
    features: dict[str, Features] = Field(min_length=1)
    systems: list[System] = Field(min_length=1)
    steps: list[Step] = Field(default=[])
    classifiers: Classifiers = Classifiers()
    split: Split = Split()
    balance: Balance = Balance()
    training: Training = Training()
    calibration: Calibration = Calibration()
    refer: Refer = Refer()
    slices: list[str] = Field(default=[])
    paper: Paper = Paper()
    swapped: dict[str, str] = Field(default={})

    @property
    def class_of(self) -> dict[str, str]:
        """The class of each table label, case-folded. Empty if every label is a class."""
        return {
            class_name(label).casefold(): name
            for name, labels in self.classes.items()
            for label in (name, *labels)
        }

    def features_of(self, system: System) -> list[str]:
        return system.features or [n for n, f in self.features.items() if f.learn == "frozen"]

    @property
    def stored_features(self) -> list[str]:
        """The names of the feature sets that are stored for every image."""
        # A set that only its head reads is for held-out images alone, unless there is no other set.
        fitted = (s for s in self.systems if s.classifier not in ("head", "ensemble"))
        read = {name for system in fitted for name in self.features_of(system)}
        names = [n for n, f in self.features.items() if f.learn == "frozen" or n in read]
        return names or list(self.features)

    def members_of(self, system: System) -> list[str]:
        return system.members or [s.title for s in self.systems if s.classifier != "ensemble"]

    @model_validator(mode="after")
    def _systems_hold_together(self) -> Self:
        titles = [system.title for system in self.systems]
        plain = [system.title for system in self.systems if system.classifier != "ensemble"]
        for index, system in enumerate(self.systems):
            where = f"systems.{index}"
            if titles.count(system.title) > 1:
                raise ValueError(f"{where}.name: two systems are called {system.title!r}")
            _among(f"{where}.features", system.features, list(self.features))
            _among(f"{where}.members", system.members, plain)
            used = [self.features[name] for name in self.features_of(system)]
            if not (plain if system.classifier == "ensemble" else used):
                raise ValueError(f"{where}: it has no features or members to work on. Name some")
            if system.classifier == "head" and (len(used) > 1 or used[0].learn == "frozen"):
                raise ValueError(
                    f"{where}.features: a head takes one set, whose `learn` is fine-tune or scratch"
                )
            if system.options and system.classifier in ("head", "ensemble"):
                raise ValueError(f"{where}.options: {system.classifier} has none")
            if system.classifier in Classifiers.model_fields:
                allowed = list(type(getattr(self.classifiers, system.classifier)).model_fields)
                _among(f"{where}.options", list(system.options), allowed)
                try:
                    self.classifiers.of(system)
                except ValidationError as error:
                    first = error.errors()[0]
                    raise ValueError(f"{where}.options.{first['loc'][0]}: {first['msg']}") from None
        return self

    @model_validator(mode="after")
    def _features_can_be_made(self) -> Self:
        for name, features in self.features.items():
            if features.view != "whole" and not self.segment:
                raise ValueError(f"features.{name}.view: {features.view} needs segment = true")
            if features.learn != "frozen" and features.pooling != "last":
                raise ValueError(f"features.{name}.pooling: a learned encoder allows only last")
            if features.encoder == "small-cnn" and features.learn != "scratch":
                raise ValueError(f"features.{name}.learn: small-cnn allows only scratch")
        return self

    @model_validator(mode="after")
    def _steps_form_a_tree(self) -> Self:
        labels = [label for names in self.classes.values() for label in set(map(class_name, names))]
        if twice := sorted({label for label in labels if labels.count(label) > 1}):
            raise ValueError(f"classes: {', '.join(twice)} is in two classes. Keep it in one")
        if self.classes:
            _among("refer.classes", self.refer.classes, list(self.classes))
            _among("balance.factors", list(self.balance.factors), list(self.classes))
        elif self.steps:
            raise ValueError("steps: a tree needs its classes listed in [classes]")
        unsplit = [sorted(self.classes)] if self.steps else []
        for index, step in enumerate(self.steps):
            _among(f"steps.{index}.branches", step.classes, list(self.classes))
            if sorted(step.classes) not in unsplit:
                raise ValueError(
                    f"steps.{index}.branches: must divide exactly one of {unsplit}, each class once"
                )
            unsplit.remove(sorted(step.classes))
            unsplit += [sorted(branch) for branch in step.branches.values() if len(branch) > 1]
        if unsplit:
            raise ValueError(f"steps: no step tells {' and '.join(unsplit[0])} apart")
        return self


def _among(key: str, names: list[str], allowed: list[str]) -> None:
    for name in names:
        if name not in allowed:
            raise ValueError(f"{key}: {name!r} is unknown. Allowed: {', '.join(allowed)}")
