"""Finding weights, and keeping them in this machine's cache under their checksum."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from lesion_core.encoders.names import parse_encoder
from lesion_core.encoders.spec import Weights
from lesion_core.errors import LesionError
from lesion_core.machine import cache_folder
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum, key_of


def file_name(weights: Weights) -> str:
    return f"weights.{weights.checksum}.safetensors"


def resolve(encoder: str, pinned: Weights | None = None) -> Weights:
    """The weights that an encoder's name stands for.

    A workspace pins a name to the weights that it first got, so that neither a change on the hub
    nor a machine without internet access changes its keys. A local file counts as it is now.
    """
    architecture, path = parse_encoder(encoder)
    if pinned and not (path and path.exists()):
        return pinned
    if path and not path.is_file():
        raise LesionError(f"The weights file {path} does not exist.")
    stamp = (path.stat().st_size, path.stat().st_ctime_ns) if path else None
    memos, memo = Folder(cache_folder("names")), f"{key_of(encoder, stamp)}.json"
    if memos.exists(memo):
        weights = Weights.model_validate_json(memos.read(memo))
        if _cached(weights).exists():
            return weights
    if path:
        weights = _from_file(architecture or _architecture_of(path), path)
    else:
        weights = _from_hub(str(architecture))
    memos.write(memo, weights.model_dump_json().encode())
    return weights


def locate(weights: Weights, homes: Sequence[str] = ()) -> Path:
    """A local file with these very weights: from the cache, one of `homes`, or the hub."""
    path = _cached(weights)
    if path.exists() and _checksum_of(path) == weights.checksum:
        return path
    for home in map(Folder, homes):
        if home.exists(file_name(weights)):
            found = remember(weights.architecture, home.read(file_name(weights)))
            if found == weights:
                return path
    if "." not in weights.architecture or _from_hub(weights.architecture) != weights:
        raise LesionError(
            f"The weights of {weights.architecture} ({file_name(weights)}) are missing or damaged"
            f"{' in ' + homes[0] if homes else ''}. Restore that file, or name the encoder again."
        )
    return path


def publish(all_weights: Iterable[Weights], home: Folder) -> None:
    """Put weights where workers and later machines find them without the hub."""
    for weights in all_weights:
        if not home.exists(file_name(weights)):
            home.write(file_name(weights), locate(weights).read_bytes())


def remember(architecture: str, data: bytes) -> Weights:
    weights = Weights(architecture=architecture, checksum=checksum(data))
    Folder(cache_folder("weights")).write(file_name(weights), data)
    return weights


def _cached(weights: Weights) -> Path:
    return cache_folder("weights") / file_name(weights)


def _checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _from_hub(architecture: str) -> Weights:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if "." not in architecture:
        from lesion_core.encoders.networks import default_tag

        architecture = default_tag(architecture)
    where = f"timm/{architecture}", "model.safetensors"
    try:
        found = try_to_load_from_cache(*where)
        path = Path(found if isinstance(found, str) else hf_hub_download(*where))
    except (OSError, ValueError) as error:
        raise LesionError(
            f"Cannot get the weights of {architecture} from huggingface.co/{where[0]} "
            f"({type(error).__name__}). Check the name and the connection; or download its "
            f"{where[1]} elsewhere and name the encoder timm:{architecture}@FILE; or use another "
            "encoder with --swap OLD=NEW."
        ) from error
    weights = Weights(architecture=architecture, checksum=_checksum_of(path))
    aside = cache_folder("weights") / f".{uuid.uuid4().hex}.tmp"
    try:
        aside.hardlink_to(path.resolve())
    except OSError:
        shutil.copyfile(path, aside)
    aside.replace(_cached(weights))
    aside.unlink(missing_ok=True)  # renaming onto a link to the same file leaves both
    return weights


def _architecture_of(path: Path) -> str:
    """From the `config.json` that timm saves beside its weights, or else the file's name."""
    config = path.with_name("config.json")
    settings = json.loads(config.read_bytes()) if config.exists() else {}
    tag = settings.get("pretrained_cfg", {}).get("tag")
    return settings.get("architecture", path.stem) + (f".{tag}" if tag else "")


def _from_file(architecture: str, path: Path) -> Weights:
    from lesion_core.encoders.networks import read_checkpoint

    return remember(*read_checkpoint(architecture, path))
