"""The arguments and options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

from lesion_core.errors import LesionError

_RECIPE, _WHERE = "Recipe (remembered by the workspace)", "Where it runs"


def _many(name: str, metavar: str, text: str, panel: str | None = None) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


_IMAGES = Argument(
    metavar="IMAGES...", help="Folders, zips, files or s3:// URLs.", show_default=False
)
_WORKSPACE = Option(
    "--workspace", "-w", metavar="DIR", help="The workspace: a folder or s3:// URL."
)

Images = Annotated[list[str], _IMAGES]
MoreImages = Annotated[list[str] | None, _IMAGES]
Workspace = Annotated[str, _WORKSPACE]
MaybeWorkspace = Annotated[str | None, _WORKSPACE]
Model = Annotated[str | None, Option("--model", metavar="DIR", help="A saved model's folder.")]
Output = Annotated[str, Option("--output", "-o", metavar="PATH", help="Where to write.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace files that Lesionflow did not write; never inputs.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Labels = Annotated[list[str] | None, _many("--labels", "CSV", "A table of labels.")]
Metadata = Annotated[
    list[str] | None, _many("--metadata", "CSV", "A table of lesion ids, age, sex and site.")
]
Masks = Annotated[list[str] | None, _many("--masks", "DIR", "Expert masks, to learn edges from.")]
Slices = Annotated[
    list[str] | None, _many("--slice", "COLUMN", "Also give figures by this column.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would be computed, and why.")]
Relearn = Annotated[bool, Option("--relearn", help="Train the fine-tuned networks again.")]
Recipe = Annotated[str | None, _many("--recipe", "NAME|FILE", "See `lesion recipes`.", _RECIPE)]
Encoders = Annotated[
    list[str] | None, _many("--encoder", "NAME", "In place of the recipe's; repeatable.", _RECIPE)
]
Swaps = Annotated[list[str] | None, _many("--swap", "OLD=NEW", "Replace one encoder.", _RECIPE)]
Precision = Annotated[
    str | None, _many("--precision", "NAME", "float32, bfloat16 or int8.", _RECIPE)
]
Settings = Annotated[list[str] | None, _many("--set", "KEY=VALUE", "Any recipe setting.", _RECIPE)]
Paper = Annotated[
    bool | None,
    _many(
        "--paper-protocol/--no-paper-protocol",
        "",
        "Also score the paper's own protocol, which leaks.",
        _RECIPE,
    ),
]
Refit = Annotated[
    bool | None,
    _many("--refit/--no-refit", "", "After scoring, train again on all lesions.", _RECIPE),
]
Workers = Annotated[int | None, _many("--workers", "N", "Local workers (one a core).", _WHERE)]
Scheduler = Annotated[
    str | None, _many("--scheduler", "ADDRESS", "A running Dask cluster.", _WHERE)
]
ClusterFile = Annotated[str | None, _many("--cluster", "FILE", "SLURM, Kubernetes or TLS.", _WHERE)]


def pairs(option: str, given: list[str] | None) -> dict[str, str]:
    found = {}
    for text in given or []:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise LesionError(f"{option} {text}: write it as NAME=VALUE.")
        found[key.strip()] = value.strip()
    return found


def settings_of(given: list[str] | None) -> dict[str, Any]:
    from lesion_core.recipes.loading import parse_value

    return {key: parse_value(value) for key, value in pairs("--set", given).items()}
