"""Checksummed records in the encoders' cache. Anything that fails its check is rebuilt."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lesion_core.store.folder import Folder
from lesion_core.store.keys import key_of

_CHECKSUM = "record_checksum"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_record(path: Path, key: str, record: dict[str, Any]) -> None:
    """Write JSON, with a checksum that covers both the record and its `key`."""
    text = json.dumps(record | {_CHECKSUM: key_of(key, record)})
    Folder(path.parent).write(path.name, text.encode())


def read_record(path: Path, key: str) -> dict[str, Any] | None:
    """Read a record; None if it is missing, damaged, without a checksum, or for another key."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    intact = isinstance(record, dict) and record.pop(_CHECKSUM, None) == key_of(key, record)
    return record if intact else None
