"""Lesionflow turns dermoscopy images into stored features, classifiers and leak-free figures.

Each name is imported when it is first used, so importing this package takes no time.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform != "win32":  # there it refuses to load, which the command must be able to say
    import lesion_core  # noqa: F401  (turns usage reports off before a user's flow starts Prefect)

if TYPE_CHECKING:
    from lesion_core.errors import LesionError
    from lesion_core.pipeline.evaluate import evaluate
    from lesion_core.use.export import Features, load_features
    from lesion_core.use.model import Model
    from lesion_core.use.prediction import Predictions, predict
    from lesion_core.use.segmentation import segment
    from lesion_flows import crossval, dask_array, extract, run, train

__all__ = [
    "Features",
    "LesionError",
    "Model",
    "Predictions",
    "crossval",
    "dask_array",
    "evaluate",
    "extract",
    "load_features",
    "predict",
    "run",
    "segment",
    "train",
]
_MODULES = {
    "lesion_core": ["__version__"],
    "lesion_core.errors": ["LesionError"],
    "lesion_core.pipeline.evaluate": ["evaluate"],
    "lesion_core.use.export": ["Features", "load_features"],
    "lesion_core.use.model": ["Model"],
    "lesion_core.use.prediction": ["Predictions", "predict"],
    "lesion_core.use.segmentation": ["segment"],
    "lesion_flows": ["crossval", "dask_array", "extract", "run", "train"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            value = getattr(importlib.import_module(module), name)
            if name in ("evaluate", "predict", "segment"):
                value = importlib.import_module("lesion_flows.subflows").as_subflow(value)
            return globals().setdefault(name, value)
    raise AttributeError(f"module 'lesionflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
