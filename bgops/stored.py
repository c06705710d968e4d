"""Dataclasses that are read back from the database, where a newer version of bgops may have written them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, ClassVar, Self, TypeVar

T = TypeVar("T")


def from_fields(cls: type[T], values: Mapping[str, Any]) -> T:
    """Builds a dataclass, ignoring any value that it has no field for."""
    assert is_dataclass(cls)
    return cls(**{each.name: values[each.name] for each in fields(cls) if each.init and each.name in values})


def to_fields(value: Any) -> Any:
    """Turns a dataclass into JSON values. Fields with `init=False` are run-time state, and are left out."""
    if is_dataclass(value):
        return {each.name: to_fields(getattr(value, each.name)) for each in fields(value) if each.init}
    return [to_fields(item) for item in value] if isinstance(value, list | tuple) else value


@dataclass(kw_only=True)
class Versioned:
    """A part of a step. Its kind and version are stored with its fields, and select its class again.

    A new field that an older runner may safely ignore needs only a default. Any other change needs a new version.
    """

    kind: ClassVar[str]
    version: ClassVar[int] = 1

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return from_fields(cls, stored)

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "version": self.version, **to_fields(self)}
