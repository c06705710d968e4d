"""The settings that affect what a statement does. They are recorded at enqueue and applied to each batch."""

from collections.abc import Iterable, Mapping

from bgops.db.errors import is_permanent, with_hint
from bgops.db.quoting import set_local
from bgops.db.session import BOOKKEEPING, Session
from bgops.errors import DatabaseError, InvalidOption

# These keep a query on its index. With stale statistics the planner may prefer to scan and sort the table.
INDEX_ORDER = {"enable_seqscan": "off", "enable_bitmapscan": "off", "enable_sort": "off", "jit": "off"}

# A step has this while it fills columns that are only bgops's own.
FILLING_SPARES = "bgops.filling_spares"
_RECORDED = (
    "timezone",
    "datestyle",
    "intervalstyle",
    "extra_float_digits",
    "bytea_output",
    "transform_null_equals",
    "default_text_search_config",
)

_OWN = "bgops depends on its own value; leave it out"
_RESERVED = {
    "statement_timeout": "use --batch-timeout",
    "transaction_timeout": "use --batch-timeout",
    "lock_timeout": "use --lock-timeout",
    "row_security": "use --allow row-security",
    "role": "connect as that role",
    "session_authorization": "connect as that role",
    "application_name": _OWN,
    "client_encoding": _OWN,
    "idle_in_transaction_session_timeout": _OWN,
    "standard_conforming_strings": _OWN,
    "transaction_isolation": _OWN,
    "transaction_read_only": _OWN,
}


def for_reading(settings: Mapping[str, str]) -> Mapping[str, object]:
    """For a transaction that only reads a step's tables. It locks no rows, so it may wait for a lock."""
    return {**settings, **BOOKKEEPING, "lock_timeout": 0}


def record(session: Session, given: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Applies `--set` to the open savepoint, and returns every setting that a batch must have."""
    # JIT compilation can take longer than a whole batch should.
    settings = {"jit": "off", "standard_conforming_strings": "on"}
    session.run(set_local(settings))
    for name, value in given:
        if name in _RESERVED:
            raise InvalidOption(f"--set cannot change {name}: {_RESERVED[name]}")
        try:
            session.run(set_local({name: value}))
        except DatabaseError as error:
            if not is_permanent(error):
                raise
            raise InvalidOption(f"the server rejects --set {name}: {with_hint(error)}") from None
        settings[name] = value
    return settings | {row["name"]: row["value"] for row in session.rows("catalog.settings", names=_RECORDED)}


def as_the_user_has(session: Session, name: str) -> str | None:
    """Where bgops has set a value of its own, it is the one that the session began with."""
    value: str | None = session.value("catalog.setting", name=name, is_overridden=name in (*_RESERVED, "jit"))
    return value


def is_for_steps(name: str, value: str) -> bool:
    """Whether a script's SET is passed on. Its timeouts are not, as bgops has its own."""
    if name in ("role", "session_authorization") or (name == "standard_conforming_strings" and value != "on"):
        raise InvalidOption(f"a script cannot set {name}: {_RESERVED[name]}")
    return name not in _RESERVED
