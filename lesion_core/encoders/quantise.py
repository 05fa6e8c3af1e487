"""Eight-bit networks."""

from typing import Any

import numpy as np

from lesion_core.imaging.views import recolour


def quantise(model: Any, samples: np.ndarray) -> Any:
    """Only the inputs of the heavy products are rounded. What passes from block to block, and is
    pooled into features, stays float32."""
    import nncf
    from nncf.quantization.advanced_parameters import AdvancedSmoothQuantParameters
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    types = [op.get_type_name() for op in model.get_ops()]
    has_dense_blocks = types.count("MatMul") > 8
    rounded = {"MatMul"} if has_dense_blocks else {"MatMul", "Convolution"}
    ignored = set(types) - rounded - {"Constant", "Parameter", "Result"}
    varied = np.stack([recolour(sample, [at]) for at, sample in enumerate(samples)])
    batches = varied.reshape(-1, *model.input().shape)
    return nncf.quantize(
        model,
        nncf.Dataset(list(batches)),
        subset_size=len(batches),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if has_dense_blocks else None,
        ignored_scope=nncf.IgnoredScope(types=sorted(ignored), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            # Real images go beyond the samples' usual range, and clipping costs more than rounding.
            activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,
            smooth_quant_alphas=AdvancedSmoothQuantParameters(matmul=0.5),
        ),
    )
