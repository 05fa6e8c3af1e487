"""Eight-bit networks."""

from typing import Any

import numpy as np

from lesion_core.errors import LesionError


def quantise(model: Any, samples: np.ndarray) -> Any:
    try:
        import nncf
    except ImportError:
        raise LesionError("--precision int8 needs the `int8` extra: install nncf.") from None

    has_dense_blocks = sum(op.get_type_name() == "MatMul" for op in model.get_ops()) > 8
    return nncf.quantize(
        model,
        nncf.Dataset([sample[None] for sample in samples]),
        subset_size=len(samples),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if has_dense_blocks else None,
    )
