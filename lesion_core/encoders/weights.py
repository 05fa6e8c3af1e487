"""Finding weights, and keeping them in this machine's cache under their checksum."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lesion_core.encoders import hub
from lesion_core.encoders.cache import read_record, sha256_of, write_record
from lesion_core.encoders.config import Config, read_config
from lesion_core.errors import LesionError
from lesion_core.machine.folders import cache_folder
from lesion_core.recipes.encoder_names import TIMM_NAMES, parse_encoder
from lesion_core.store.folder import Folder
from lesion_core.store.keys import checksum, key_of
from lesion_core.store.weights import Weights, file_name

# Raise it whenever a file is read or checked differently, or the cache's memos will answer for it.
_MEMO_VERSION = 2


def resolve(
    encoder: str, pinned: Weights | None = None, search_paths: Sequence[str] = ()
) -> Weights:
    """The weights that an encoder's name stands for. A local file must hold the whole network.

    A workspace pins a name to the weights that it first got, so that neither a change on the hub
    nor a machine without internet access changes its keys. A local file and its `config.json`
    count as they are now. Once the file has gone, its copy in the cache or in one of `search_paths`
    takes its place.
    """
    architecture, path = parse_encoder(encoder)
    if path is None:
        return pinned or _memoised(architecture, lambda: _from_hub(str(architecture)))
    if pinned and not path.exists():
        return _resolve_copy(path, pinned, search_paths)
    if not path.is_file():
        raise LesionError(f"The weights file {path} does not exist.")
    config = read_config(path, architecture and TIMM_NAMES.get(architecture, architecture))
    name, stat = architecture or _architecture_of(path, config), path.stat()
    source = str(path.absolute()), stat.st_size, stat.st_ctime_ns
    return _memoised((name, source, config), lambda: _from_file(name, path, config, str(path)))


def locate(weights: Weights, search_paths: Sequence[str] = ()) -> Path:
    """A local file with these very weights: from the cache, one of `search_paths`, or the hub."""
    if not _bring_to_cache(weights, search_paths) and (
        "." not in weights.architecture or _from_hub(weights.architecture) != weights
    ):
        raise LesionError(
            f"The weights of {weights.architecture} ({file_name(weights)}) are missing or damaged"
            f"{' in ' + search_paths[0] if search_paths else ''}. "
            "Restore that file, or name the encoder again."
        )
    return _cached(weights)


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


def _bring_to_cache(weights: Weights, search_paths: Sequence[str] = ()) -> bool:
    """Whether the cache has an intact copy, once one has been sought in `search_paths`."""
    path, name = _cached(weights), file_name(weights)
    if path.exists() and sha256_of(path)[:32] == weights.checksum:
        return True
    for home in map(Folder, search_paths):
        if home.exists(name) and checksum(data := home.read(name)) == weights.checksum:
            remember(weights.architecture, data)
            return True
    return False


def _memoised(source: object, read: Callable[[], Weights]) -> Weights:
    """Reading weights needs torch, which takes seconds to import."""
    key = key_of(_MEMO_VERSION, source)
    memo = cache_folder("names") / f"{key}.json"
    if (record := read_record(memo, key)) and _bring_to_cache(weights := Weights(**record)):
        return weights
    weights = read()
    write_record(memo, key, weights.model_dump())
    return weights


def _resolve_copy(path: Path, pinned: Weights, search_paths: Sequence[str]) -> Weights:
    """Version 0.1 pinned files without checking that they load, so a pin is checked like a file."""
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
    aside = cache_folder("weights") / f".{uuid.uuid4().hex}.tmp"
    try:
        aside.hardlink_to(path)
    except OSError:
        shutil.copyfile(path, aside)
    aside.replace(_cached(weights))
    aside.unlink(missing_ok=True)  # renaming onto a link to the same file leaves both
    return weights


def _architecture_of(path: Path, config: Config | None) -> str:
    """From the `config.json` that timm saves beside its weights, or else the file's name."""
    config = config or Config()
    return (config.architecture or path.stem) + (f".{config.tag}" if config.tag else "")


def _from_file(architecture: str, path: Path, config: Config | None, title: str) -> Weights:
    from lesion_core.encoders.checkpoints import read_checkpoint

    try:
        return remember(*read_checkpoint(architecture, path, config))
    except LesionError as error:
        raise LesionError(f"{title} cannot be an encoder. {error}") from error
