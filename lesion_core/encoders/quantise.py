"""Post-training quantisation to int8."""

from typing import Any

import numpy as np

from lesion_core.imaging.views import recolour


def quantise(model: Any, samples: np.ndarray) -> Any:
    """Quantise the inputs of heavy products only. Block outputs, and so features, stay float32."""
    import nncf
    from nncf.quantization.advanced_parameters import AdvancedSmoothQuantParameters
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    types = [op.get_type_name() for op in model.get_ops()]
    has_dense_blocks = types.count("MatMul") > 8
    rounded = {"MatMul"} if has_dense_blocks else {"MatMul", "Convolution"}
    ignored = set(types) - rounded - {"Constant", "Parameter", "Result"}
    varied = np.stack([recolour(sample, [seed]) for seed, sample in enumerate(samples)])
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
