"""How a step is laid out in an operation's row, so that the first release can share the table.

A runner of the first release would run an unknown kind of work as a plain statement, and would ignore an unknown
limit. It does skip an operation whose `handler` it has not imported, so such an operation is hidden from it
behind a handler name that only later runners claim to have. Those leave what they do not know queued by themselves.
"""

from collections.abc import Collection, Mapping
from typing import Any

from bgops.options import is_off

_HIDDEN = "bgops>=0.2"

# What the first release knows.
_WORKS = {("statement", 1), ("handler", 1), ("sweep", 1)}
_WALKER = {"kind": "key", "version": 1}
_LIMITS = {
    "batch_size",
    "batch_time",
    "batch_timeout",
    "lock_timeout",
    "parallel",
    "sleep",
    "rate",
    "max_lag",
    "max_wal_rate",
    "max_archive_backlog",
    "hold_while",
    "window",
    "vacuum_every",
    "skip_errors",
    "canary",
}
# It fails on any other key in the column `walk`, so a walker's other fields go in `definition`.
_WALK_KEYS = {"table", "only", "alias", "columns", "index", "unique", "signature", "bounding", "skipping"}


def hidden_name(requires: str | None) -> str:
    return f"{_HIDDEN} {requires}" if requires else _HIDDEN


def handler_names(code: Collection[str]) -> list[str]:
    """The values of the column `handler` that a runner with this code can work."""
    return sorted({*code, *map(hidden_name, [None, *code])})


def required_code(handler: str | None) -> str | None:
    if handler is None or handler == _HIDDEN:
        return None
    return handler.removeprefix(f"{_HIDDEN} ")


def has_new_limits(options: Mapping[str, str]) -> bool:
    return any(name not in _LIMITS and not is_off(text) for name, text in options.items())


def to_columns(
    work: Mapping[str, Any], walker: Mapping[str, Any], options: Mapping[str, str], *, has_steps: bool = False
) -> dict[str, Any]:
    is_known = (work["kind"], work["version"]) in _WORKS and _WALKER.items() <= walker.items()
    is_known &= not has_steps and not work.get("saves") and not has_new_limits(options)
    handler = work["requires"] if is_known else hidden_name(work["requires"])
    definition = {name: value for name, value in work.items() if name != "requires"}
    definition["walker"] = {name: value for name, value in walker.items() if name not in _WALK_KEYS}
    return {
        "handler": handler,
        "definition": definition | ({"handler": handler} if handler else {}),
        "walk": {name: value for name, value in walker.items() if name in _WALK_KEYS},
    }


def from_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """The first release stored no versions, and no kind of walker."""
    requires = required_code(row["handler"])
    return {
        "requires": requires,
        "work": {"version": 1, **row["definition"], "requires": requires},
        "walker": {**row["walk"], **row["definition"].get("walker", _WALKER)},
    }
