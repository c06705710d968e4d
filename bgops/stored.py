"""Converts dataclasses to and from the JSON in which they are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

T = TypeVar("T")


def from_fields(cls: type[T], values: Mapping[str, Any]) -> T:
    """Builds a dataclass and those nested in it, ignoring any value that they have no field for."""
    assert is_dataclass(cls)
    given = [each for each in fields(cls) if each.init and each.name in values]
    return cls(**{each.name: _read(each.type, values[each.name]) for each in given})


def _read(annotation: Any, value: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if value is None:
        return None
    if origin is UnionType:
        fitting = (each for each in arguments if is_dataclass(each) and _names(each) == value.keys())
        return _read(next(fitting, arguments[0]), value)
    if origin is Sequence:
        return [_read(arguments[0], item) for item in value]
    if origin is Mapping:
        return {name: _read(arguments[1], item) for name, item in value.items()}
    if isinstance(annotation, type) and is_dataclass(annotation):
        return from_fields(annotation, value)
    return value


def _names(cls: Any) -> set[str]:
    return {each.name for each in fields(cls) if each.init}


def to_fields(value: Any) -> Any:
    """Fields with `init=False` are run-time state, and are left out."""
    if is_dataclass(value):
        return {each.name: to_fields(getattr(value, each.name)) for each in fields(value) if each.init}
    if isinstance(value, Mapping):
        return {name: to_fields(item) for name, item in value.items()}
    return [to_fields(item) for item in value] if isinstance(value, list | tuple) else value
