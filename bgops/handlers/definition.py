"""`@bgops.handler`: a Python function that does a batch's work."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec

from bgops.errors import InvalidOption
from bgops.functions import require_plain_function

if TYPE_CHECKING:
    from bgops.handlers.batch import Batch

P = ParamSpec("P")

# The types of JSON value that are accepted for each annotation that can be checked.
_JSON_TYPES: dict[Any, tuple[type, ...]] = {
    bool: (bool,),
    int: (int,),
    float: (int, float),
    str: (str,),
    list: (list,),
    dict: (dict,),
    type(None): (type(None),),
}


class Handler(Generic[P]):
    """Made by `@bgops.handler`. Calling it calls the function."""

    def __init__(
        self,
        function: Callable[Concatenate["Batch", P], int | None],
        table: str,
        where: str | None,
        name: str | None,
        database: str | None,
    ) -> None:
        require_plain_function(function, "a handler")
        update_wrapper(self, function)
        self._function = function
        self.table, self.where, self.database = table, where, database
        self.name: str = name or function.__name__

    def __call__(self, batch: "Batch", /, *args: P.args, **kwargs: P.kwargs) -> int | None:
        return self._function(batch, *args, **kwargs)


def handler(
    *, table: str, where: str | None = None, name: str | None = None, database: str | None = None
) -> Callable[[Callable[Concatenate["Batch", P], int | None]], Handler[P]]:
    """Declares a function that is called for each batch of `table`, and returns the rows that it changed.

    `where` is SQL that says which rows it is for. Its keyword arguments are given when it is queued.
    """
    return lambda function: Handler(function, table, where, name, database)


def stored_arguments(function: Handler[...], arguments: Mapping[str, Any]) -> str:
    """Returns the arguments as JSON text, after checking that they fit the handler and round-trip."""
    if not isinstance(arguments, Mapping):
        raise InvalidOption(f"the arguments of {function.name} must be a dict, by name")
    try:
        text = json.dumps(dict(arguments), allow_nan=False, sort_keys=True)
        has_odd_keys = _has_odd_keys(arguments)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidOption(f"the arguments of {function.name} must be JSON values: {error}") from None
    if has_odd_keys:
        raise InvalidOption(
            f"the arguments of {function.name} must be JSON values: make every dict key a str"
        )
    if why := incompatibility(function, json.loads(text)):
        raise InvalidOption(why)
    return text


def _has_odd_keys(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(not isinstance(key, str) or _has_odd_keys(item) for key, item in value.items())
    return isinstance(value, list | tuple) and any(map(_has_odd_keys, value))


def incompatibility(function: Handler[...], arguments: Mapping[str, Any]) -> str | None:
    """Why the function cannot be called with these arguments, if it cannot."""
    signature = inspect.signature(function)
    takes = f"{function.name}({', '.join(signature.parameters)})"
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for name in arguments.keys() - signature.parameters.keys():
            return f"the handler {takes} has no argument {name!r}"
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        return f"the arguments do not fit the handler {takes}: {error}"
    try:
        hints = typing.get_type_hints(inspect.unwrap(function))
    except (NameError, TypeError):
        return None
    for name in arguments.keys() & hints.keys():
        hint, value = hints[name], arguments[name]
        choices = (
            typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else [hint]
        )
        accepted = [_JSON_TYPES.get(typing.get_origin(choice) or choice) for choice in choices]
        if all(accepted) and not any(type(value) in (kinds or ()) for kinds in accepted):
            quote = f"; as text it is --arg '{name}=\"{value}\"'" if str in choices else ""
            return (
                f"the handler {takes} takes {name} as {inspect.formatannotation(hint)}, not {value!r}{quote}"
            )
    return None
