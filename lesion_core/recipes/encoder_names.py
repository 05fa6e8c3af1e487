"""The ways to name an encoder."""

from pathlib import Path

from lesion_core.errors import LesionError

SMALL_CNN = "small-cnn"
EDGES = "edges"
TIMM_NAMES = {
    "densenet121": "densenet121.tv_in1k",
    "mobilenet-v1": "mobilenetv1_100.ra4_e3600_r224_in1k",
    "mobilenet-v2": "mobilenetv2_100.ra_in1k",
    "mobilenet-v3": "mobilenetv3_large_100.ra_in1k",
    "vgg16": "vgg16.tv_in1k",
    "vgg19": "vgg19.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "convnext-tiny": "convnext_tiny.fb_in22k",
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
}


def is_file(encoder: str) -> bool:
    return encoder.lower().endswith((".safetensors", ".pth", ".pt", ".ckpt", ".bin"))


def parse_encoder(encoder: str, where: str = "") -> tuple[str | None, Path | None]:
    """The architecture, if the name gives it, and the local weights file, if there is one."""
    if encoder.startswith("timm:"):
        architecture, _, path = encoder.removeprefix("timm:").partition("@")
        return architecture, Path(path) if path else None
    if is_file(encoder):
        return None, Path(encoder)
    if encoder == SMALL_CNN or encoder.lower() in TIMM_NAMES:
        return TIMM_NAMES.get(encoder.lower(), encoder), None
    raise LesionError(
        f"{where}{encoder!r} is not an encoder. Allowed: {', '.join(TIMM_NAMES)}, {SMALL_CNN}, "
        "timm:NAME, a weights file, or timm:NAME@FILE"
    )


def short_name(encoder: str) -> str:
    """A name for columns and reports, with no path in it."""
    architecture, path = parse_encoder(encoder)
    if path:
        return architecture or path.stem
    return encoder.removeprefix("timm:")
