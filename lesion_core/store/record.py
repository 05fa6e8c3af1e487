"""The base of typed values that are stored: as JSON, or as an `.npz` that cannot run code."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from lesion_core.store.packing import pack, unpack


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        arbitrary_types_allowed=True,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    def to_bytes(self) -> bytes:
        return pack(self.model_dump(exclude_none=True))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls.model_validate(unpack(data))

    def replace(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


def stored_as(name: str) -> Any:
    """A field whose name in stored files differs from its name in the code."""
    return Field(validation_alias=name, serialization_alias=name)
