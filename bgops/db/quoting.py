"""Values and names as SQL text.

Values are written into the text, not bound. One form then serves psycopg, psycopg2 and PgBouncer, nothing
in a user's statement is mistaken for a placeholder, and the planner sees the bounds that prune partitions.
"""

import json
import re
from collections.abc import Mapping

from psycopg import sql

from bgops.errors import InvalidOption


class Sql(str):
    """Text that is SQL already, to be placed in a query as it is."""

    __slots__ = ()


def identifier(*parts: str) -> str:
    try:
        return sql.Identifier(*parts).as_string(None)
    except UnicodeEncodeError:
        raise InvalidOption("a name is not valid text; set the terminal to UTF-8") from None


def name_parts(text: str, what: str, counts: tuple[int, ...]) -> tuple[str, ...]:
    """A dotted SQL name, read as the server would: unquoted letters are folded to lower case."""
    part = r'"(?:[^"]|"")+"|[^\W\d][\w$]*'
    found = (
        re.findall(part, text)
        if isinstance(text, str) and re.fullmatch(rf"({part})(\.({part}))*", text)
        else []
    )
    if len(found) not in counts:
        raise InvalidOption(
            f"{what} cannot be {text!r}: give its SQL name, with double quotes where SQL needs them"
        )
    return tuple(
        name[1:-1].replace('""', '"') if name[0] == '"' else name.encode().lower().decode() for name in found
    )


def literal(value: object) -> str:
    """A constant that reads the same under any `standard_conforming_strings`. Mappings become JSON."""
    if isinstance(value, Sql):
        return value
    if value is None:
        return "NULL"
    if isinstance(value, bool | int):
        return str(value).lower() if value >= 0 else f"({value})"
    if isinstance(value, Mapping):
        # A database in SQL_ASCII rejects escapes for anything but ASCII.
        value = json.dumps(value, ensure_ascii=False)
    elif isinstance(value, list | tuple):
        items = (str(item).replace("\\", "\\\\").replace('"', '\\"') for item in value)
        value = "{" + ",".join(f'"{item}"' for item in items) + "}"
    text = str(value)
    if "\0" in text:
        raise InvalidOption("PostgreSQL cannot store a NUL character; remove it from the text")
    quoted = "'" + text.replace("'", "''") + "'"
    return "E" + quoted.replace("\\", "\\\\") if "\\" in text else quoted


def set_local(settings: Mapping[str, object]) -> str:
    """One statement that sets these until the transaction ends. None means the server's default."""
    return _setting(settings, is_local=True)


def set_session(settings: Mapping[str, object]) -> str:
    return _setting(settings, is_local=False)


def _setting(settings: Mapping[str, object], *, is_local: bool) -> str:
    texts = {name: None if value is None else str(value) for name, value in settings.items()}
    return "SELECT " + ", ".join(
        f"set_config({literal(name)}, {literal(text)}, {literal(is_local)})" for name, text in texts.items()
    )


def milliseconds(seconds: float) -> int:
    """A value for a timeout setting, where 0 means no limit."""
    return 0 if seconds == float("inf") else max(1, round(seconds * 1000))
