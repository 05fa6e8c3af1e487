"""Test whether this processor computes int8 and bfloat16 correctly."""

from functools import cache
from typing import Any

import numpy as np

from lesion_core.errors import LesionError

_CHANNELS = 64


def require_arithmetic(precision: str) -> None:
    """Raise a `LesionError` if features in this precision would be wrong on this processor."""
    if precision == "int8" and not _sums_int8_exactly():
        raise LesionError(
            "This processor has no VNNI: its 8-bit sums overflow, so int8 features would be wrong. "
            "Use --precision float32, or a processor with VNNI. A model that was trained in int8 "
            "needs one too."
        )
    if precision == "bfloat16" and not _runs_bfloat16():
        raise LesionError("This processor has no bfloat16. Use --precision float32.")


@cache
def _sums_int8_exactly() -> bool:
    # Without VNNI, pairs of products are added in 16 bits, which 2 * 255 * 127 exceeds.
    from openvino import opset13

    def rounded(node: Any, low: int, high: int) -> Any:
        limits = [opset13.constant(np.float32(limit)) for limit in (low, high, low, high)]
        return opset13.fake_quantize(node, *limits, high - low + 1)

    pixels = opset13.parameter([1, _CHANNELS, 8, 8], np.float32)
    weights = opset13.constant(np.full((_CHANNELS, _CHANNELS, 1, 1), 127, np.float32))
    sums = _convolve(pixels, rounded(pixels, 0, 255), rounded(weights, -127, 127), "f32", 255)
    return bool(np.allclose(sums, _CHANNELS * 255 * 127))


@cache
def _runs_bfloat16() -> bool:
    """Test by running: without bfloat16, OpenVINO either fails or silently uses float32."""
    from openvino import opset13

    pixels = opset13.parameter([1, _CHANNELS, 8, 8], np.float32)
    weights = opset13.constant(np.ones((_CHANNELS, _CHANNELS, 1, 1), np.float32))
    try:  # bfloat16 rounds this value to 1
        return bool((_convolve(pixels, pixels, weights, "bf16", 1 + 2**-10) == _CHANNELS).all())
    except RuntimeError:
        return False


def _convolve(parameter: Any, inputs: Any, weights: Any, hint: str, fill: float) -> np.ndarray:
    import openvino

    node = openvino.opset13.convolution(inputs, weights, [1, 1], [0, 0], [0, 0], [1, 1])
    settings = {
        "INFERENCE_PRECISION_HINT": hint,
        "INFERENCE_NUM_THREADS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    model = openvino.Core().compile_model(openvino.Model(node, [parameter]), "CPU", settings)
    return model(np.full(tuple(parameter.shape), fill, np.float32))[0]
