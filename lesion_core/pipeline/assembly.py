"""Choosing a system on validation lesions, and saving it as a model."""

from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

from lesion_core import __version__
from lesion_core.catalog.fingerprint import as_array
from lesion_core.catalog.identity import lesion_ties
from lesion_core.encoders.spec import Extraction
from lesion_core.encoders.weights import publish
from lesion_core.errors import MissingResults
from lesion_core.evaluation.assessment import Assessed
from lesion_core.learning.dataset import grouping, stored_rows
from lesion_core.learning.inference import Fitted
from lesion_core.learning.novelty import fit_novelty
from lesion_core.learning.systems import Experiment, shared_reductions
from lesion_core.pipeline.study import Study
from lesion_core.recipes.diagnoses import class_name
from lesion_core.recipes.encoder_names import short_name
from lesion_core.recipes.schema import Recipe, System
from lesion_core.store.history import now
from lesion_core.store.packing import unpack
from lesion_core.store.results import ResultSet
from lesion_core.use.model import detail_limit, save_model

_NOVELTY_ROWS = 4000
_LIBRARIES = ("numpy", "opencv-python-headless", "scikit-learn", "timm", "torch", "zarr")


def choose(assessed: dict[str, Assessed]) -> str:
    return min(assessed, key=lambda title: assessed[title].figures["validation"]["balanced_loss"])


def members(recipe: Recipe, title: str) -> list[System]:
    """The systems that were fitted for this one: itself, or those of an ensemble."""
    systems = {system.title: system for system in recipe.systems}
    if systems[title].classifier != "ensemble":
        return [systems[title]]
    return [systems[member] for member in recipe.members_of(systems[title])]


def provenance(study: Study) -> dict[str, Any]:
    """The data, recipe, weights and versions, with no path in them."""
    recipe = study.recipe.model_dump(mode="json")
    for features in recipe["features"].values():
        features["encoder"] = short_name(features["encoder"])
    weights = {
        name: [spec.encoder.weights.model_dump() for spec in specs]
        for name, specs in study.specs.features().items()
    }
    versions = {"lesionflow": __version__} | {name: metadata.version(name) for name in _LIBRARIES}
    return {"data": study.dataset.key, "recipe": recipe, "weights": weights, "versions": versions}


def save(study: Study, experiment: Experiment, assessed: dict[str, Assessed], name: str) -> None:
    """Save the chosen system as `experiment` fitted it: the very arrays that were evaluated."""
    workspace, title = study.workspace, choose(assessed)
    systems, fitted = members(study.recipe, title), []
    for system in systems:
        if (data := workspace.artifact("systems", experiment.system_key(system))) is None:
            raise MissingResults(f"The stored system {system.title} is missing or damaged.")
        own = assessed[system.title].rule["temperature"] / len(systems)
        fitted.append(
            {"steps": unpack(data)["steps"], "weight": 1 if system.title == title else own}
        )
    shared: dict[str, Fitted] = {}
    for step in (step for member in fitted for step in member["steps"]):
        step["inputs"] = [shared.setdefault(part["id"], part) for part in step["inputs"]]
    # The first set also tells unfamiliar images, which a network's inner blocks do best.
    inputs = [part["key"] for part in shared.values()]
    describing = min(
        study.recipe.kept,
        key=lambda own: (
            study.recipe.features[own].pooling != "blocks",
            experiment.keys[own][0] not in inputs,
        ),
    )
    inputs.insert(0, experiment.keys[describing][0])
    specs = {spec.key: spec for own in study.features(experiment.dataset).values() for spec in own}
    extraction = Extraction.of([specs[key] for key in inputs], study.specs.outline())
    publish((encoder.weights for encoder in extraction.encoders), workspace.weights)
    refit = experiment.dataset.part("test").empty
    split = study.split.assign(role="train") if refit else study.split
    trained = split["content"][split["role"] == "train"]
    parameters = {
        "members": fitted,
        "rule": assessed[title].rule,
        "novelty": _novelty(study, inputs[0]),
        "seen": _seen(study, split),
        "least_detail": detail_limit(filter(None, map(study.facts.get, trained))),
    }
    labels = study.recipe.classes
    card = {
        "id": name,
        "created": now(),
        "system": title,
        "classes": study.dataset.classes,
        "labels": [list(map(class_name, labels.get(c, [c]))) for c in study.dataset.classes],
        "referred_classes": [study.dataset.classes[at] for at in assessed[title].rule["referred"]],
        "balanced_accuracy": assessed[title].figures["test"]["balanced_accuracy"],
        "refit_of": study.evaluated_id() if refit else None,
        **grouping(study.split),
        "extraction": extraction.model_dump(mode="json"),
        "keys": [spec.key for spec in extraction.features],
        "provenance": provenance(study),
        "uses": _uses(study),
    }
    ids = {role: _lesion_ids(split[split["role"] == role]) for role in ("train", "validation")}
    save_model(workspace, name, card, parameters, ids)


def _uses(study: Study) -> list[str]:
    """The keys of the stored results and fits behind the model's report, which `gc` keeps."""
    keys = [study.evaluated_id(), *(spec.key for spec in study.specs.extraction().outlines)]
    for experiment in study.experiments() + study.refits():
        keys += [key for own in experiment.keys.values() for key in own]
        keys += [own.key for alike in shared_reductions(experiment) for own in alike]
        fitted = (system for system in study.recipe.systems if system.classifier != "ensemble")
        keys += map(experiment.system_key, fitted)
    return sorted(set(keys))


def _novelty(study: Study, key: str) -> Fitted:
    dataset, results = study.dataset, ResultSet(study.workspace.results(key))
    train, validation = (dataset.part(role)[:_NOVELTY_ROWS] for role in ("train", "validation"))
    values = results.values(stored_rows(train) + stored_rows(validation))
    return fit_novelty(values[: len(train)], values[len(train) :])


def _seen(study: Study, split: pd.DataFrame) -> dict[str, Fitted]:
    """Hashes of the pictures that shaped the model."""
    seen = {}
    for role in ("train", "validation"):
        rows = split[split["role"] == role]
        contents = set(rows["content"])
        for lesson in study.lessons_used() if role == "train" else []:
            contents |= set(lesson["contents"]) - set(split["content"])  # since deleted
        prints = [study.fingerprints[c] for c in sorted(contents) if c in study.fingerprints]
        seen[role] = {"ties": np.array(sorted(contents), "S32"), "prints": as_array(prints)}
    return seen


def _lesion_ids(rows: pd.DataFrame) -> np.ndarray:
    return np.array(sorted({tie for links in rows["links"] for tie in lesion_ties(links)}), "S32")
