"""The paragraph that says how a report's figures came about, for a paper's methods."""

from lesion_core.evaluation.intervals import DRAWS
from lesion_core.recipes.schema import Recipe, System
from lesion_core.report.summary import Counts, Findings
from lesion_core.report.words import groups_in_words

_VIEWS = {
    "whole": "the whole image",
    "crop": "a crop around the lesion",
    "masked": "the masked lesion",
}


def methods(findings: Findings, design: str) -> str:
    """`design` says how the rows were held out, and which of them chose and calibrated."""
    provenance, data = findings.provenance, findings.data
    recipe = Recipe.model_validate(provenance.recipe)
    versions = ", ".join(f"{name} {version}" for name, version in provenance.versions.items())
    fold = "" if "test" in data.split or len(data.split) == 1 else "fold "
    parts = "; ".join(f"{fold}{name}: {_counted(counts)}" for name, counts in data.split.items())
    sets = []
    for name, features in recipe.features.items():
        files = ", ".join(
            f"{w.architecture} {w.checksum[:12]}" for w in provenance.weights.get(name, ())
        )
        reduce = features.reduce
        reduced = f", reduced by {reduce.method} to at most {reduce.size}" * (
            reduce.method != "none"
        )
        sets.append(
            f"{features.encoder} ({features.learn}{f', weights {files}' * bool(files)}) on "
            f"{_VIEWS[features.view]}{', enhanced' * features.enhanced}, at {features.size[0]}x"
            f"{features.size[1]} pixels with {features.pooling} pooling{reduced}"
        )
    systems = "; ".join(_described(recipe, system) for system in recipe.systems)
    sentences = [
        f"The classes were {', '.join(findings.classes)}.",
        "Images that shared an id, a picture or a patch of skin were kept together as a group.",
        groups_in_words(data.groups or {}),
        design,
        f"The counts were, for {parts}.",
        "Lesions were outlined by a gradient vector flow snake." * recipe.segment,
        f"Features were computed in {recipe.precision} by {'; '.join(sets)}.",
        f"The systems were: {systems}. Classes were evened out by {recipe.balance.method}.",
        best_of_folds(recipe),
        f"Intervals are 95% intervals from {DRAWS:,} draws of a Bayesian bootstrap over groups, "
        "with one imaginary lesion that is right or wrong at random. They leave out the variation "
        "between training runs.",
        "Differences are paired, and corrected for their number by max-T."
        * bool(findings.comparisons),
        f"The seeds were {recipe.split.seed} for splits and {recipe.training.seed} for training. "
        f"The software was {versions}.",
    ]
    return " ".join(filter(None, sentences))


def best_of_folds(recipe: Recipe) -> str:
    return (
        f"Each step was fitted up to {recipe.training.folds} times, on different training lesions, "
        "and the best fit was kept (training.folds). That picks a model: it is no cross-validation."
    ) * (recipe.training.folds > 1)


def _counted(counts: Counts) -> str:
    patients = f" in {counts.patients:,} patients" if counts.patients else ""
    return f"{counts.images:,} images of {counts.lesions:,} lesions{patients}"


def _described(recipe: Recipe, system: System) -> str:
    if system.classifier == "ensemble":
        return f"{system.title} (the mean of {', '.join(recipe.members_of(system))})"
    settings = ", ".join(f"{k}={v}" for k, v in dict(recipe.classifiers.of(system)).items())
    return f"{system.title} ({settings})" if settings else system.title
