"""Turns connection strings into libpq parameters. Error messages here never include the string."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Self
from urllib.parse import quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from bgops.errors import InvalidOption

# A runner must notice a server that vanished without closing its connections.
_DEFAULTS = {
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}

# A connection string has no place for a parameter of bgops's own, so this one travels at the end of `options`.
# It is taken out again before connecting.
_ROLE = " -c bgops.role="


class Renewable(str):
    """A URL that is asked for again before each connection, because its password may be short-lived."""

    __slots__ = ("renew",)
    renew: Callable[[], str]

    def __new__(cls, renew: Callable[[], str]) -> Self:
        url = super().__new__(cls, renew())
        url.renew = renew
        return url


def with_role(options: str, role: str) -> str:
    """Adds a role to libpq's `options`. bgops sets it after connecting, as a pooler refuses it at start-up."""
    return options + _ROLE + quote(role)


def split_role(given: dict[str, str]) -> tuple[dict[str, str], str | None]:
    """Returns the parameters for libpq, and the role if there is one."""
    options, found, role = given.get("options", "").partition(_ROLE)
    return (given | {"options": options}, unquote(role)) if found else (given, None)


def known_to_libpq(given: Mapping[str, Any]) -> dict[str, Any]:
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    return {name: value for name, value in given.items() if name in known}


def _malformed(why: str) -> InvalidOption:
    return InvalidOption(
        f"the database URL is malformed: {why}. Write postgresql://user@host:5432/dbname or "
        '"host=... dbname=...", and percent-encode any @, / or % in a password'
    )


def parameters(url: str) -> dict[str, str]:
    text = re.sub(r"^postgres(ql)?(\+\w+)?://", "postgresql://", url.strip(), flags=re.IGNORECASE)
    if text.startswith("postgresql://"):
        # libpq would take part of such a password for the host or database, and print it in its error.
        authority, _, rest = text.removeprefix("postgresql://").partition("/")
        if authority.count("@") > 1 or (":" in authority and re.match(r"[^?]*@|[^=]*@", rest)):
            raise _malformed("it has an @ where none can be")
    elif re.match(r"[\w+:]+://", text):
        raise _malformed("it does not begin with postgresql://")
    try:
        given = {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except (psycopg.Error, UnicodeError) as error:
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        raise _malformed(
            f"libpq has no parameter {unknown[1]}" if unknown else "libpq cannot read it"
        ) from None
    ports = given.get("port", "").split(",")
    if not all(re.fullmatch(r"\d{0,5}", port) and int(port or 1) in range(1, 65536) for port in ports):
        raise _malformed("its port is not a number from 1 to 65535")
    defaults = dict(_DEFAULTS)
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = "10"
    if "," in given.get("host", ""):
        defaults["target_session_attrs"] = "read-write"
    return defaults | given | {"client_encoding": "UTF8"}
