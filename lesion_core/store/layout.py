"""The names of the files that Lesionflow keeps in a workspace. Any other file is the user's."""

import re

MARKER = "workspace.json"
CARD = "model.json"
PREDICTIONS = "predictions"  # the artifact of held-out predictions, and the folder of their CSVs
REFIT = "-refit"  # ends the name of a model that was trained again on all lesions
_SUM, _KEY, _PART, _MODEL = "[0-9a-f]{32}", r"[\w-]+", r"\w+-\d+", "[^.].*"
_VERSION = rf"\d{{8}}[ab]\.{_SUM}\.(json|parquet)"
_WEIGHTS = rf"weights\.{_SUM}\.safetensors"
_SET = rf"results/(facts|sketches|failures|outlines|features)-{_KEY}"
_KINDS = f"(reducers|reduced|systems|scores|predictions|lessons|mistakes|checkpoints-{_KEY})"
_FILES = [
    [re.compile(part) for part in pattern.split("/")]
    for pattern in (
        re.escape(MARKER),
        f"state/(setup|history|files|departed|joins|summary|last)/{_VERSION}",
        f"state/(splits|seen)/{_KEY}/{_VERSION}",
        rf"{_SET}/rows/{_PART}\.{_SUM}\.parquet",
        rf"{_SET}/values/{_PART}\.zarr/(zarr\.json|c\.0\.0)",
        rf"artifacts/{_KINDS}/{_KEY}/{_KINDS}\.{_SUM}\.(npz|parquet|safetensors)",
        f"weights/{_WEIGHTS}",
        rf"models/{_MODEL}/(model\.json(\.damaged)?|parameters\.{_SUM}\.npz|{_WEIGHTS})",
        rf"reports/{_MODEL}/((report|private)\.html|methods\.txt|metrics\.json(\.damaged)?)",
        rf"reports/{_MODEL}/checksums\.{_SUM}\.json",
        rf"reports/{_MODEL}/figures/{_KEY}\.(svg|pdf)",
        rf"reports/{_MODEL}/tables/{_KEY}\.(csv|tex)",
        r"predictions/(crossval-)?[0-9a-f]{12}/predictions(-with-details|-paper-protocol)?\.csv",
    )
]
_UNFINISHED = re.compile(rf"\.{_SUM}\.tmp")


def is_own_file(path: str) -> bool:
    """Whether a path, relative to the workspace, is one of Lesionflow's files."""
    parts = path.split("/")
    if _UNFINISHED.fullmatch(parts[-1]):
        return len(parts) == 1 or is_own(path.rpartition("/")[0])
    return any(len(parts) == len(pattern) and _begins(pattern, parts) for pattern in _FILES)


def is_own(path: str) -> bool:
    """Whether it is one of Lesionflow's files, or a folder that may hold them."""
    parts = path.split("/")
    return any(len(parts) <= len(pattern) and _begins(pattern, parts) for pattern in _FILES)


def _begins(pattern: list[re.Pattern[str]], parts: list[str]) -> bool:
    return all(map(re.Pattern.fullmatch, pattern, parts))
