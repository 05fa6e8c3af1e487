"""timm's weights from the Hugging Face hub."""

import errno
import logging
import re
from pathlib import Path

from lesion_core.encoders.cache import sha256_of
from lesion_core.errors import LesionError

log = logging.getLogger(__name__)
_FILE = "model.safetensors"


def fetch(architecture: str) -> tuple[Path, str]:
    """Return the weights file in the hub's cache and its SHA-256, downloading it if needed."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(f"timm/{architecture}", _FILE)
    except (OSError, ValueError):  # the download will hit the same error, and explain it
        cached = None
    path = Path(cached) if isinstance(cached, str) else _download(architecture, again=False)
    if not _is_intact(path, digest := sha256_of(path)):
        log.warning("The downloaded weights of %s are damaged. Fetching them again.", architecture)
        path = _download(architecture, again=True)
        if not _is_intact(path, digest := sha256_of(path)):
            raise LesionError(_advice(architecture, "the file arrives damaged"))
    return path.resolve(), digest


def _is_intact(path: Path, digest: str) -> bool:
    # The hub's cache links each large file to a blob that is named after its SHA-256.
    name = path.readlink().name if path.is_symlink() else ""
    return name == digest or not re.fullmatch("[0-9a-f]{64}", name)


def _download(architecture: str, again: bool) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(f"timm/{architecture}", _FILE, force_download=again))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        code = error.errno if isinstance(error, OSError) else None
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT):
            raise LesionError(
                f"Cannot keep the weights of {architecture} ({error}). Set HF_HOME to a folder "
                "that can be written and has room."
            ) from error
        # Only the kind of error is shown: its text may hold a proxy's password.
        raise LesionError(_advice(architecture, type(error).__name__)) from error


def _advice(architecture: str, cause: str) -> str:
    return (
        f"Cannot get the weights of {architecture} from huggingface.co/timm/{architecture} "
        f"({cause}). Check the name, the connection and any proxy (HTTPS_PROXY, and SSL_CERT_FILE "
        f"for its certificate); or download its {_FILE} elsewhere and name the encoder "
        f"timm:{architecture}@FILE; or use another encoder with --swap OLD=NEW."
    )
