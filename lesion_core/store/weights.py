"""How a network's weights are named in workspaces, models and the cache."""

from lesion_core.recipes.base import Section


class Weights(Section):
    architecture: str
    checksum: str


def file_name(weights: Weights) -> str:
    return f"weights.{weights.checksum}.safetensors"
