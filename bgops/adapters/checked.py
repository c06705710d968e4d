"""Remembers, for each of a caller's connections, the result of a check that is too slow for every call."""

from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from bgops.adapters.callers import Caller

T = TypeVar("T")


class Checked(Generic[T]):
    def __init__(self) -> None:
        self._results: WeakKeyDictionary[Any, T] = WeakKeyDictionary()

    def get(self, caller: Caller) -> T | None:
        return self._results.get(caller.driver)

    def set(self, caller: Caller, result: T) -> None:
        self._results[caller.driver] = result
