"""How the templates write values."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from bgops.db.keys import format_key
from bgops.text import mask_connection_strings, one_line, plural, printable, with_database
from bgops.units import format_duration, format_size


def as_text(value: object) -> object:
    """Applied to all that a template prints, before Jinja escapes it."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else printable(mask_connection_strings(str(value)))


def _number(value: float, most: float = float("inf")) -> str:
    return f"{most:,}+" if value > most else f"{value:,.0f}"


def _short(value: float) -> str:
    for unit in ("", "k", "M"):
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:,.1f}B"


def _duration(seconds: float) -> str:
    return format_duration(max(round(abs(seconds)), 1))


def _moment(when: str | float) -> str:
    time = datetime.fromisoformat(when) if isinstance(when, str) else datetime.fromtimestamp(when, UTC)
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


FILTERS: dict[str, Callable[..., Any]] = {
    "duration": _duration,
    "key": format_key,
    "moment": _moment,
    "number": _number,
    "one_line": one_line,
    "plural": plural,
    "short": _short,
    "size": format_size,
    "with_database": with_database,
}
