"""Making a model of the chosen system."""

from importlib import metadata

import numpy as np

from lesion_core import __version__
from lesion_core.catalog.identity import FITTING_ROLES, Grouping, Seen
from lesion_core.encoders.spec import Extraction
from lesion_core.encoders.weights import publish
from lesion_core.errors import MissingResults
from lesion_core.evaluation.assessment import Assessed, ranked
from lesion_core.learning.dataset import Dataset, stored_rows
from lesion_core.learning.fitted import FittedSystem, Input
from lesion_core.learning.novelty import Novelty, fit_novelty
from lesion_core.learning.systems import Experiment, shared_reductions
from lesion_core.pipeline.study import Study
from lesion_core.recipes.diagnoses import class_name
from lesion_core.recipes.encoder_names import short_name
from lesion_core.recipes.schema import Recipe, System
from lesion_core.store.history import now
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import Workspace
from lesion_core.use.card import Card, Provenance
from lesion_core.use.model import Parameters, SeenPictures, detail_limit, save_model
from lesion_core.use.snapshot import Snapshot

_NOVELTY_ROWS = 4000
_LIBRARIES = ("numpy", "opencv-python-headless", "scikit-learn", "timm", "torch", "zarr")


def chosen_members(recipe: Recipe, assessed: dict[str, Assessed]) -> list[System]:
    """The systems that are fitted for the chosen one: itself, or the members of an ensemble."""
    systems = {system.title: system for system in recipe.systems}
    if (chosen := ranked(assessed)[0].system).classifier != "ensemble":
        return [chosen]
    return [systems[title] for title in recipe.members_of(chosen)]


def provenance(snapshot: Snapshot, dataset: Dataset) -> Provenance:
    recipe, sets = snapshot.recipe.model_dump(mode="json"), snapshot.specs.features()
    for features in recipe["features"].values():
        features["encoder"] = short_name(features["encoder"])
    return Provenance(
        data=dataset.key,
        recipe=recipe,
        weights={name: [spec.encoder.weights for spec in sets[name]] for name in sets},
        versions={"lesionflow": __version__}
        | {name: metadata.version(name) for name in _LIBRARIES},
    )


def make_model(study: Study, dataset: Dataset, assessed: dict[str, Assessed]) -> None:
    """Save the chosen system as it was fitted on `dataset`: the leak-free one, or the refit."""
    snapshot, recipe, workspace = study.snapshot, study.snapshot.recipe, study.snapshot.workspace
    experiment, chosen, refit = (
        study.experiment(dataset),
        ranked(assessed)[0],
        dataset is study.refit,
    )
    members = _members(workspace, experiment, assessed)
    keys = [
        source.features for member in members for step in member.steps for source in step.inputs
    ]
    # The first set also serves to detect novelty, which a network's inner blocks do best.
    first = min(
        recipe.stored_features,
        key=lambda name: (
            recipe.features[name].pooling != "blocks",
            experiment.keys[name][0] not in keys,
        ),
    )
    keys.insert(0, experiment.keys[first][0])
    specs = {spec.key: spec for by_step in study.features(dataset).values() for spec in by_step}
    extraction = Extraction.of([specs[key] for key in keys], snapshot.specs.outline())
    publish((encoder.weights for encoder in extraction.encoders), workspace.weights)

    split = study.split.assign(role="train") if refit else study.split
    earlier = (content for network in study.trained_networks() for content in network.contents)
    facts = study.pictures.facts
    seen = Seen.pictures(split, {c: row["fingerprint"] for c, row in facts.items()}, earlier)
    parameters = Parameters(
        members=members,
        rule=chosen.rule,
        novelty=_novelty(ResultSet(workspace.results(keys[0])), study.dataset),
        seen={
            role: SeenPictures(
                contents=np.array(seen.keys[role], "S32"), fingerprints=seen.fingerprints[role]
            )
            for role in FITTING_ROLES
        },
        least_detail=detail_limit(filter(None, map(facts.get, seen.keys["train"]))),
    )
    card = Card(
        id=study.model_id() if refit else study.evaluated_id(),
        created=now(),
        system=chosen.result.name,
        classes=dataset.classes,
        labels=[list(map(class_name, recipe.classes.get(c, [c]))) for c in dataset.classes],
        referred_classes=[dataset.classes[index] for index in chosen.rule.referred],
        balanced_accuracy=chosen.result.test.balanced_accuracy,
        refit_of=study.evaluated_id() if refit else None,
        **Grouping.of(study.split)._asdict(),
        extraction=extraction,
        keys=[spec.key for spec in extraction.features],
        provenance=provenance(snapshot, study.dataset),
        uses=_uses(study),
    )
    save_model(workspace, card.id, card, parameters, Seen.lesion_ids(split))


def _members(
    workspace: Workspace, experiment: Experiment, assessed: dict[str, Assessed]
) -> list[FittedSystem]:
    """The very arrays that were evaluated. An input that several members have is stored once."""
    systems, members, shared = chosen_members(experiment.recipe, assessed), [], dict[str, Input]()
    is_ensemble = systems[0].title != ranked(assessed)[0].system.title
    for system in systems:
        if (data := workspace.artifact("systems", experiment.system_key(system))) is None:
            raise MissingResults(f"The stored system {system.title} is missing or damaged.")
        steps = [
            step.replace(inputs=[shared.setdefault(source.id, source) for source in step.inputs])
            for step in FittedSystem.from_bytes(data).steps
        ]
        weight = assessed[system.title].rule.inverse_temperature / len(systems)
        members.append(FittedSystem(steps=steps, weight=weight if is_ensemble else 1))
    return members


def _uses(study: Study) -> list[str]:
    """The keys of the stored results and fits behind the model's report."""
    outlines = study.snapshot.specs.extraction().outlines
    keys = {study.evaluated_id(), *(spec.key for spec in outlines)}
    for whole in map(study.experiment, study.datasets):
        keys.update(*whole.keys.values(), map(whole.system_key, whole.systems))
        keys.update(fold.scores_key(system) for fold in whole.inner for system in fold.systems)
        for experiment in (whole, *whole.inner):
            keys.update(one.key for alike in shared_reductions(experiment) for one in alike)
    return sorted(keys)


def _novelty(results: ResultSet, dataset: Dataset) -> Novelty:
    train, validation = (dataset.part(role)[:_NOVELTY_ROWS] for role in FITTING_ROLES)
    values = results.values(stored_rows(train) + stored_rows(validation))
    return fit_novelty(values[: len(train)], values[len(train) :])
