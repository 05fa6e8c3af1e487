"""Content hashes, and the keys that name results."""

import hashlib
import json
from typing import Any


def checksum(data: bytes) -> str:
    """The first 128 bits of SHA-256: an image's identity, and every stored file's seal."""
    return hashlib.sha256(data).hexdigest()[:32]


def key_of(*parts: Any) -> str:
    """A key for everything that shapes a result: JSON values and pydantic models."""
    text = json.dumps(parts, sort_keys=True, default=lambda model: model.model_dump(mode="json"))
    return checksum(text.encode())[:16]
