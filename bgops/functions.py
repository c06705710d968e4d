"""A check of the functions that an application gives to bgops."""

import inspect
from collections.abc import Callable
from typing import Any

from bgops.errors import InvalidOption


def require_plain_function(function: Callable[..., Any], what: str) -> None:
    """Refuses async functions and generators. Calling one would do nothing, and look like success."""
    kinds = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    if not callable(function) or any(is_kind(function) for is_kind in kinds):
        raise InvalidOption(f"{what} must be a plain function, with no async and no yield")
