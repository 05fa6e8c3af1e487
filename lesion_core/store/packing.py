"""Nested dicts and lists of arrays and JSON values, as one `.npz` that cannot run code."""

import io
import json
from typing import Any

import numpy as np


def pack(value: Any) -> bytes:
    arrays: dict[str, Any] = {}
    names: dict[int, str] = {}

    def set_aside(array: np.ndarray | np.generic) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        name = names.setdefault(id(array), f"array{len(arrays)}")  # a shared array is stored once
        arrays[name] = array
        return {"$array": name}

    text = json.dumps(value, default=set_aside).encode()
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, structure=np.frombuffer(text, np.uint8), **arrays)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    with np.load(io.BytesIO(data), allow_pickle=False) as file:
        arrays = dict(file)
        return json.loads(
            arrays["structure"].tobytes(),
            object_hook=lambda node: arrays[node["$array"]] if "$array" in node else node,
        )
