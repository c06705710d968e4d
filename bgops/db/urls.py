"""Turns connection strings into libpq parameters. Error messages here never include the string."""

import os
import re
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
_TRANSACTION_ROLE = " -c bgops.transaction_role="


def with_role(options: str, role: str, *, is_pooled: bool) -> str:
    """Adds a role to libpq's `options`. A pooler refuses it at start-up, so each transaction must set it."""
    if is_pooled:
        return options + _TRANSACTION_ROLE + quote(role)
    return f"{options} -c role=" + re.sub(r"[\\\s]", r"\\\g<0>", role)


def split_transaction_role(given: dict[str, str]) -> tuple[dict[str, str], str | None]:
    """Returns the parameters for libpq, and the role that each transaction must set, if there is one."""
    options, found, role = given.get("options", "").partition(_TRANSACTION_ROLE)
    return (given | {"options": options}, unquote(role)) if found else (given, None)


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
