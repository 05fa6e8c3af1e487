"""Content hashes, and the keys that name results."""

import hashlib
import json
from typing import Any


def checksum(data: bytes) -> str:
    """The first 128 bits of SHA-256, which identify an image and verify a stored file."""
    return hashlib.sha256(data).hexdigest()[:32]


def key_of(*parts: Any) -> str:
    """Hash everything that determines a result, given as JSON values and pydantic models."""
    text = json.dumps(parts, sort_keys=True, default=lambda model: model.model_dump(mode="json"))
    return checksum(text.encode())[:16]
