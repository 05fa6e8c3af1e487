"""Finding weights, and keeping them in this machine's cache under their checksum."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lesion_core.encoders import hub
from lesion_core.encoders.cache import read_record, sha256_of, write_record
from lesion_core.encoders.config import Config, read_config
from lesion_core.errors import LesionError
from lesion_core.machine.folders import cache_folder
from lesion_core.recipes.encoder_names import TIMM_NAMES, parse_encoder
from lesion_core.store import disk
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.weights import Weights, file_name

# Raise this whenever files are read or checked differently, to invalidate cached results.
_MEMO_VERSION = 2


def resolve(
    encoder: str, pinned: Weights | None = None, search_paths: Sequence[str] = ()
) -> Weights:
    """Resolve an encoder's name to weights. A local file must hold the whole network.

    A workspace pins each name to the weights that it first got, so its keys survive changes on the
    hub and work offline. A local file and its `config.json` override the pin. If the file is gone,
    its copy in the cache or in `search_paths` is used.
    """
    architecture, path = parse_encoder(encoder)
    if path is None:
        return pinned or _memoised(architecture, lambda: _from_hub(str(architecture)))
    if pinned and not path.exists():
        return _resolve_copy(path, pinned, search_paths)
    if not path.is_file():
        raise LesionError(f"The weights file {path} does not exist. Correct the encoder's path.")
    config = read_config(path, architecture and TIMM_NAMES.get(architecture, architecture))
    stated, stat = config or Config(), path.stat()
    tag = f".{stated.tag}" if stated.tag else ""
    name = architecture or (stated.architecture or path.stem) + tag
    source = str(path.absolute()), stat.st_size, stat.st_ctime_ns
    return _memoised((name, source, config), lambda: _from_file(name, path, config, str(path)))


def locate(weights: Weights, search_paths: Sequence[str] = ()) -> Path:
    """Return a local file with these exact weights, from the cache, `search_paths` or the hub."""
    if not _bring_to_cache(weights, search_paths) and (
        "." not in weights.architecture or _from_hub(weights.architecture) != weights
    ):
        raise LesionError(
            f"The weights of {weights.architecture} ({file_name(weights)}) are missing or damaged"
            f"{' in ' + search_paths[0] if search_paths else ''}. "
            "Restore that file, or name the encoder again."
        )
    return _cached(weights)


def publish(all_weights: Iterable[Weights], folder: Folder) -> None:
    """Copy weights to `folder`, where workers and other machines find them without the hub."""
    for weights in all_weights:
        if not folder.exists(file_name(weights)):
            folder.write(file_name(weights), locate(weights).read_bytes())


def add_to_cache(architecture: str, data: bytes) -> Weights:
    weights = Weights(architecture=architecture, checksum=checksum(data))
    Folder(cache_folder("weights")).write(file_name(weights), data)
    return weights


def _cached(weights: Weights) -> Path:
    return cache_folder("weights") / file_name(weights)


def _bring_to_cache(weights: Weights, search_paths: Sequence[str] = ()) -> bool:
    """Ensure an intact copy in the cache, from `search_paths` if needed; False if none exists."""
    path, name = _cached(weights), file_name(weights)
    if path.exists() and sha256_of(path)[:32] == weights.checksum:
        return True
    for folder in map(Folder, search_paths):
        if folder.exists(name) and checksum(data := folder.read(name)) == weights.checksum:
            add_to_cache(weights.architecture, data)
            return True
    return False


def _memoised(source: object, read: Callable[[], Weights]) -> Weights:
    """Cache the result of `read` on disk, since it needs torch, which takes seconds to import."""
    key = key_of(_MEMO_VERSION, source)
    memo = cache_folder("names") / f"{key}.json"
    if (record := read_record(memo, key)) and _bring_to_cache(weights := Weights(**record)):
        return weights
    weights = read()
    write_record(memo, key, weights.model_dump())
    return weights


def _resolve_copy(path: Path, pinned: Weights, search_paths: Sequence[str]) -> Weights:
    """Check a pin's stored copy like a new file, since version 0.1 pinned files unchecked."""
    if not _bring_to_cache(pinned, search_paths):
        return pinned
    config, title = read_config(path, pinned.architecture), f"The stored copy of {path}"
    return _memoised(
        (pinned, config), lambda: _from_file(pinned.architecture, _cached(pinned), config, title)
    )


def _from_hub(architecture: str) -> Weights:
    if "." not in architecture:
        from lesion_core.encoders.networks import default_tag

        architecture = default_tag(architecture)
    path, digest = hub.fetch(architecture)
    weights = Weights(architecture=architecture, checksum=digest[:32])
    aside = Path(disk.temporary_name(str(_cached(weights))))
    try:
        aside.hardlink_to(path)
    except OSError:
        shutil.copyfile(path, aside)
    aside.replace(_cached(weights))
    aside.unlink(missing_ok=True)  # renaming onto a link to the same file leaves both
    return weights


def _from_file(architecture: str, path: Path, config: Config | None, title: str) -> Weights:
    from lesion_core.encoders.checkpoints import read_checkpoint

    try:
        return add_to_cache(*read_checkpoint(architecture, path, config))
    except LesionError as error:
        raise LesionError(f"{title} cannot be an encoder. {error}") from error
