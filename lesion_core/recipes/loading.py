"""Reading recipes, changing them with options, and explaining what is wrong with them.

A recipe is kept as its plain TOML values, so that later options still reach `[defaults]`.
"""

import copy
import json
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from lesion_core.errors import LesionError
from lesion_core.recipes.encoder_names import is_file, parse_encoder, short_name
from lesion_core.recipes.schema import Recipe, System

Values = dict[str, Any]
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


@dataclass(frozen=True)
class Changes:
    """The options that change a recipe."""

    recipe: str | None = None
    encoders: Sequence[str] = ()
    swaps: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    compare_encoders: bool = False

    @classmethod
    def of(
        cls,
        recipe: str | os.PathLike[str] | None = None,
        encoders: Iterable[str] | None = None,
        swap: Mapping[str, str] | None = None,
        settings: Mapping[str, Any] | None = None,
        classifier: Any = None,
        precision: str | None = None,
        paper_protocol: bool | None = None,
        refit: bool | None = None,
        slices: Iterable[str] | None = None,
    ) -> "Changes":
        """From the keywords of `lesionflow.run`. The last five each stand for one setting."""
        systems = None if classifier is None else [system_for(classifier)]
        shortcuts = {
            "precision": precision,
            "paper.compare": paper_protocol,
            "refit": refit,
            "systems": systems,
            "slices": [slices] if isinstance(slices, str) else list(slices or ()) or None,
        }
        settings = dict(settings or {}) | {k: v for k, v in shortcuts.items() if v is not None}
        names = [encoders] if isinstance(encoders, str) else list(encoders or ())
        return cls(os.fspath(recipe) if recipe else None, names, swap or {}, settings)

    def apply(self, remembered: Values | None) -> Values:
        fresh = self.recipe or remembered is None
        values = read_recipe(self.recipe or "default") if fresh else copy.deepcopy(remembered)
        assert values is not None
        parse_recipe(values)
        if self.encoders:
            _replace_encoders(values, self.encoders)
        for old, new in self.swaps.items():
            _swap(values, old, new)
        for key, value in self.settings.items():
            _set(values, key, value)
        if self.compare_encoders and self.encoders[1:]:
            _each_and_fused(values)
        parse_recipe(values)
        _anchor_files(values, Path.cwd())
        return values


def read_recipe(name: str) -> Values:
    path = BUILT_IN.get(name, Path(name))
    if not path.is_file():
        raise LesionError(
            f"There is no recipe {name!r}. Give a TOML file, or one of: {', '.join(BUILT_IN)}."
        )
    try:
        values = {"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise LesionError(f"{path} is not valid TOML: {error}") from error
    if (base := values.pop("features_from", None)) is not None:
        if base not in list(BUILT_IN):
            raise LesionError(f"Recipe: features_from: must be one of {', '.join(BUILT_IN)}")
        values["features"] = _merged(_features(read_recipe(base)), values.get("features", {}))
    parse_recipe(values)
    _anchor_files(values, path.absolute().parent)
    return values


def parse_recipe(values: Values) -> Recipe:
    if isinstance(values.get("features"), dict):
        values = values | {"features": _features(values)}
    values = {key: value for key, value in values.items() if key != "defaults"}
    try:
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        raise LesionError(f"Recipe: {_explain(error.errors()[0])}") from None
    for name, settings in recipe.features.items():
        parse_encoder(settings.encoder, where=f"Recipe: features.{name}.encoder: ")
    return recipe


def parse_value(text: str) -> Any:
    """The value of `--set KEY=VALUE`: TOML, or else plain text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def system_for(estimator: Any) -> Values:
    """The recipe's entry for a scikit-learn classifier."""
    kind = type(estimator)
    module = ".".join(part for part in kind.__module__.split(".") if not part.startswith("_"))
    if not module.startswith("sklearn."):
        raise LesionError(f"{kind.__name__} is not scikit-learn's own, and a model holds no code.")
    try:
        options = json.loads(json.dumps(estimator.get_params(deep=False)))
    except TypeError as error:
        raise LesionError(f"{kind.__name__} may have only plain values as options.") from error
    return {"classifier": f"{module}.{kind.__name__}", "options": options}


def _features(values: Values) -> Values:
    """Each set of features, with the recipe's `[defaults]` filled in."""
    if not isinstance(defaults := values.get("defaults", {}), dict):
        raise LesionError("Recipe: defaults: must be a table of feature settings")
    sets = values["features"]
    return {name: _merged({"encoder": name} | defaults, sets[name]) for name in sets}


def _merged(base: Any, changes: Any) -> Any:
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        section: Any = Recipe
        for part in error["loc"][:-1]:
            if isinstance(section, type) and issubclass(section, BaseModel):
                section = section.model_fields[part].annotation
                if type(None) in get_args(section):
                    section = get_args(section)[0]
            else:
                section = get_args(section)[-1]
        return f"{key}: unknown key. Allowed: {', '.join(section.model_fields)}"
    message = error["msg"].removeprefix("Value error, ")
    given = "" if error["type"] in ("value_error", "missing") else f", not {error['input']!r}"
    return f"{key}: {message}{given}" if key else message


def _anchor_files(values: Values, folder: Path) -> None:
    """Make paths to weights absolute, so that they hold wherever a later run starts."""
    for name, settings in parse_recipe(values).features.items():
        if is_file(settings.encoder):
            architecture, mark, path = settings.encoder.rpartition("@")
            if not architecture.startswith("timm:"):
                architecture, mark, path = "", "", settings.encoder
            path = os.path.abspath(folder / Path(path).expanduser())
            values["features"][name]["encoder"] = architecture + mark + path


def _replace_encoders(values: Values, encoders: Sequence[str]) -> None:
    """Each of the recipe's classifiers, on the given encoders fused."""
    features = {short_name(encoder): {"encoder": encoder} for encoder in encoders}
    if len(features) < len(set(encoders)):
        numbered = enumerate(dict.fromkeys(encoders), 1)  # a path must not reach the report
        features = {f"{short_name(encoder)}-{n}": {"encoder": encoder} for n, encoder in numbered}
    systems = {
        System(classifier=system["classifier"], options=system.get("options", {})).title: {
            k: system[k] for k in ("classifier", "options") if k in system
        }
        for system in values["systems"]
        if system["classifier"] not in ("head", "ensemble")
    }
    values["features"] = features
    values["systems"] = list(systems.values()) or [{"classifier": "logistic"}]


def _each_and_fused(values: Values) -> None:
    """The first classifier, on each set of features alone and on all together."""
    first = values["systems"][0]
    sets = [[name] for name in values["features"]] + [list(values["features"])]
    values["systems"] = [first | {"features": names, "name": ""} for names in sets]


def _swap(values: Values, old: str, new: str) -> None:
    encoders = {name: settings.encoder for name, settings in parse_recipe(values).features.items()}
    swapped = values.setdefault("swapped", {})
    if old not in encoders.values():
        if swapped.get(old) == short_name(new):  # the same command, given again
            return
        allowed = ", ".join(sorted(set(encoders.values())))
        raise LesionError(f"--swap {old}: the recipe has no such encoder. Allowed: {allowed}")
    swapped[old] = short_name(new)
    # Names follow the swap, so that no figure stands under a network that did not make it.
    names = {}
    for name, encoder in encoders.items():
        renamed = name.replace(old, short_name(new)) if encoder == old else name
        names[name] = f"{renamed}-for-{old}" if renamed != name and renamed in encoders else renamed
    titles = [system.title for system in parse_recipe(values).systems]
    values["features"] = {
        names[name]: settings | {"encoder": new if encoders[name] == old else encoders[name]}
        for name, settings in values["features"].items()
    }
    for system in values["systems"]:
        system["features"] = [names[name] for name in system.get("features", [])]
    members = [system.pop("members", []) for system in values["systems"]]
    retitled = dict(zip(titles, (s.title for s in parse_recipe(values).systems), strict=True))
    for system, old_titles in zip(values["systems"], members, strict=True):
        system["members"] = [retitled[title] for title in old_titles]


def _set(values: Values, key: str, value: Any) -> None:
    *path, last = key.split(".")
    section: Any = values
    try:
        for part in path:
            is_list = isinstance(section, list)
            section = section[int(part)] if is_list else section.setdefault(part, {})
        section[int(last) if isinstance(section, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise LesionError(f"--set {key}: the recipe has no such setting.") from None
