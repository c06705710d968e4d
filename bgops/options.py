"""Every option of an operation, declared once for the command line, the config file and Python.

Pacing options are stored as the text that was given, so that `show` and psql display what was typed.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from bgops import units
from bgops.errors import InvalidOption

METHODS = ("auto", "range", "list", "snapshot")
_STORED = ("allow", "key", "table", "method", "schemas", "cascade", "follow", "keep_undo", "set")
# These can be turned off for one trigger, as NAME=TRIGGER.
_TRIGGER_GUARDS = ("delete-trigger", "undo-trigger")
GUARDS = (
    "no-where",
    "self-read",
    "row-security",
    "foreign-table",
    *_TRIGGER_GUARDS,
    "outside-effects",
    "late-writes",
    "blocking",
    "move-column",
)

# The headings under which `--help` lists the options.
WORK, IDENTITY, SIZE, SPEED, HOLDS, SAFETY, CONNECTION = HEADINGS = (
    "What to run",
    "Name and order",
    "Batch size",
    "Speed",
    "When to hold",
    "Trying it out, and bad rows",
    "Connection",
)

# PostgreSQL's timeouts are 32-bit counts of milliseconds.
_LONGEST_TIMEOUT = 24 * 86400
_LONGEST_UNDO = 3650 * 86400


@dataclass(frozen=True)
class Window:
    opens: time
    closes: time
    zone: ZoneInfo

    def __str__(self) -> str:
        return f"{self.opens:%H:%M}-{self.closes:%H:%M} {self.zone.key}"


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo("UTC" if name.upper() == "UTC" else name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; use a name such as UTC or Europe/Berlin") from None


def _window(text: str) -> Window:
    clock = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
    match = re.fullmatch(rf"{clock}\s*[-\u2013]\s*{clock}(?:\s+(\S+))?", text.strip())
    if not match:
        raise ValueError('give two times and a zone, such as "22:00-06:00 Europe/Berlin"')
    opens, closes = (time(int(match[n]) % 24, int(match[n + 1])) for n in (1, 3))
    if opens == closes:
        raise ValueError("it opens and closes at the same time; use off to run at all hours")
    return Window(opens, closes, time_zone(match[5] or "UTC"))


def above_zero(read: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if (value := read(text)) <= 0:
            raise ValueError("it must be above zero")
        return value

    return checked


def _timeout(text: str) -> float:
    if not 0.001 <= (seconds := units.parse_duration(text)) <= _LONGEST_TIMEOUT:
        raise ValueError("give 1ms to 24 days, or off for no limit")
    return seconds


def _share(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)\s*%", text.strip())
    if not match or not 0 < float(match[1]) <= 100:
        raise ValueError("give a share of the table's rows, such as 10%")
    return float(match[1]) / 100


def _per_second(read: Callable[[str], float]) -> Callable[[str], float]:
    return above_zero(lambda text: read(re.sub(r"\s*/\s*s(ec)?\s*$", "", text)))


def _on(text: str) -> bool:
    if text.strip().lower() not in ("on", "true"):
        raise ValueError("give on or off")
    return True


def _query(text: str) -> str:
    if not text.strip():
        raise ValueError("give a query that returns true while the operation should hold")
    return text


def _pacing(
    default: Any, read: Callable[[str], Any], metavar: str, heading: str, about: str, off: Any = math.inf
) -> Any:
    metadata = {"read": read, "metavar": metavar, "heading": heading, "help": about, "off": off}
    return field(default=default, metadata=metadata)


_count = above_zero(units.parse_count)


@dataclass(frozen=True)
class Pacing:
    """How fast an operation may go. Times are seconds, sizes are bytes, and a lifted limit is infinite."""

    batch_size: int | None = _pacing(
        None, _count, "N", SIZE, "Examine this many rows in each batch. [sized automatically]", off=None
    )
    batch_time: float = _pacing(0.05, _timeout, "TIME", SIZE, "Size batches to take about this long. [50ms]")
    batch_timeout: float | None = _pacing(
        None,
        _timeout,
        "TIME",
        SIZE,
        "Roll back a batch whose SQL takes longer, and try a smaller one. [half of deadlock_timeout, at most 2s]",
    )
    lock_timeout: float = _pacing(
        0.1,
        _timeout,
        "TIME",
        SIZE,
        "Wait at most this long for a lock, then come back to the row later. [100ms]",
    )
    yielding: bool = _pacing(
        True, _on, "on|off", SPEED, "Slow down by itself while that helps the application. [on]", off=False
    )
    parallel: float = _pacing(1, _count, "N", SPEED, "Run up to this many batches at once. [1]")
    sleep: float = _pacing(
        0.0, units.parse_duration, "TIME", SPEED, "Wait this long between batches.", off=0.0
    )
    rate: float = _pacing(
        math.inf, _per_second(units.parse_number), "N", SPEED, "Change at most this many rows a second."
    )
    max_lag: float | None = _pacing(
        None, _timeout, "TIME", HOLDS, "Hold while a standby is further behind than this. [10s]"
    )
    max_wal_rate: float = _pacing(
        math.inf,
        _per_second(units.parse_size),
        "SIZE",
        SPEED,
        "Slow down to keep the whole server's WAL below this much a second, such as 20MB.",
    )
    max_archive_backlog: float | None = _pacing(
        None,
        above_zero(units.parse_size),
        "SIZE",
        HOLDS,
        "Hold while more WAL than this is waiting to be archived. [512MB]",
    )
    max_slot_lag: float | None = _pacing(
        None,
        above_zero(units.parse_size),
        "SIZE",
        HOLDS,
        "Hold while a logical slot has more than this left to decode. By default, bgops holds only when more "
        "writes would invalidate a slot.",
    )
    hold_while: str | None = _pacing(
        None, _query, "SQL", HOLDS, "Hold while this query returns true.", off=None
    )
    window: Window | None = _pacing(
        None,
        _window,
        "HOURS",
        HOLDS,
        'Run only in these hours, such as "22:00-06:00 Europe/Berlin".',
        off=None,
    )
    vacuum_every: float = _pacing(
        math.inf,
        _share,
        "PERCENT",
        SPEED,
        "Vacuum each time this share of the table has changed, such as 10%.",
    )
    skip_errors: float = _pacing(
        0, units.parse_count, "N", SAFETY, "Set aside up to this many rows that fail, and do the rest. [0]"
    )
    canary: float = _pacing(
        math.inf,
        _count,
        "N",
        SAFETY,
        "Pause after about this many rows have changed, so that you can check them.",
    )

    @classmethod
    def read(cls, texts: Mapping[str, str]) -> "Pacing":
        return cls(**{name: _read(name, text) for name, text in texts.items() if name in PACING})

    @property
    def lag_limit(self) -> float:
        return 10.0 if self.max_lag is None else self.max_lag

    @property
    def largest_batch(self) -> float:
        """The most rows that must go together for every limit to hold."""
        return max(min(self.batch_size or math.inf, self.canary / 4, self.rate / 5), 1)

    def deadline(self, deadlock_timeout: float) -> float:
        """By default a batch gives up before the application's deadlock check can fire."""
        return min(deadlock_timeout / 2, 2.0) if self.batch_timeout is None else self.batch_timeout


PACING = {option.name: option.metadata for option in fields(Pacing)}


def with_batch_time(default: str, names: Iterable[str] = PACING) -> dict[str, Mapping[str, Any]]:
    """The pacing options of a command whose batches aim at another time than usual."""
    return {
        name: {**PACING[name], "help": PACING[name]["help"].replace("[50ms]", f"[{default}]")}
        for name in names
    }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_off(text: str) -> bool:
    return text.strip().lower() == "off"


def _read(name: str, text: str) -> Any:
    if _is_off(text) or (name, text.strip().lower()) == ("batch_size", "adaptive"):
        return PACING[name]["off"]
    try:
        return PACING[name]["read"](text)
    except ValueError as error:
        raise InvalidOption(f"{flag(name)} cannot be {text!r}: {error}") from None


def as_text(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, float):
        return f"{value:f}"
    return "off" if value is False else str(value)


def period(name: str, value: object) -> float:
    """A duration that was given in Python, where a number is seconds. None and `off` are for ever."""
    text = f"{value:f}s" if type(value) in (int, float) else as_text(False if value is None else value)
    try:
        return math.inf if text == "off" else above_zero(units.parse_duration)(text)
    except ValueError as error:
        raise InvalidOption(f"{name} cannot be {value!r}: {error}") from None


def pacing_texts(given: Mapping[str, object]) -> dict[str, str]:
    """The pacing options among those given, checked and in their stored form."""
    texts = {name: as_text(value) for name, value in given.items() if name in PACING and value is not None}
    Pacing.read(texts)
    return texts


def reject_unknown(given: Iterable[str], known: Iterable[str], what: str) -> None:
    names = sorted(known)
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            way_out = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(names)}"
            raise InvalidOption(f"unknown {what} {name!r}; {way_out}")


def _what(default: Any, metavar: str | None, heading: str, about: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "heading": heading, "help": about})


@dataclass(frozen=True)
class Options:
    """What to do, and the pacing options that were given."""

    name: str | None = _what(
        None,
        "NAME",
        IDENTITY,
        "A name to use instead of its id. Work that has finished under a name is not repeated.",
    )
    again: bool = _what(
        False, None, IDENTITY, "Run it even though the same work has finished or was cancelled."
    )
    allow: tuple[str, ...] = _what((), "GUARD", WORK, f"Turn off a safety check: {', '.join(GUARDS)}.")
    key: tuple[str, ...] = _what(
        (), "COL[,COL]", WORK, "The indexed columns by which rows are split into batches. [the primary key]"
    )
    table: str | None = _what(
        None, "TABLE", WORK, "For an INSERT, a MERGE or :batch, the table to split into batches."
    )
    method: str = _what(
        "auto",
        "|".join(METHODS),
        WORK,
        "How to split it into batches. bgops plan says which auto chooses, and why. [auto]",
    )
    schemas: str | None = _what(
        None, "PATTERN", WORK, "Run it in each schema that matches a pattern such as 'tenant_*'."
    )
    cascade: bool = _what(
        False, None, WORK, "For a DELETE, do its foreign keys' actions in batches too, children first."
    )
    follow: tuple[str, ...] = _what(
        (),
        "LINK",
        WORK,
        "With --cascade, also delete through this: a foreign key's name, child.column, child.column=parent.column "
        "with an optional WHERE, or all for every key with no action.",
    )
    keep_undo: float | None = _what(
        None,
        "TIME",
        SAFETY,
        "Save what it overwrites for bgops undo, until this long after it ends, such as 7d.",
    )
    after: tuple[str, ...] = _what((), "OP", IDENTITY, "Start only when that operation has finished.")
    unordered: bool = _what(
        False, None, IDENTITY, "Do not wait for earlier operations on the table, or make later ones wait."
    )
    set: tuple[tuple[str, str], ...] = _what(
        (), "SETTING=VALUE", WORK, "A PostgreSQL setting for each batch, such as work_mem=256MB."
    )
    pacing: Mapping[str, str] = field(default_factory=dict)
    # What a step's batches have seen triggers do to the tables that it reads: by each one's name, the verbs.
    trigger_writes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def batch_size(self) -> int | None:
        return Pacing.read(self.pacing).batch_size

    def to_stored(self) -> dict[str, Any]:
        """Those that an operation's steps are compiled with, and that a repeat is compared with."""
        return {name: getattr(self, name) for name in _STORED} | {"follow": sorted(set(self.follow))}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], name: str | None, pacing: Mapping[str, str]) -> "Options":
        values = {each: stored[each] for each in (*_STORED, "trigger_writes") if each in stored}
        return cls(name=name, pacing=pacing, **values)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        reject_unknown(given, [*WHAT, *PACING], "option")
        allow = [name.strip() for text in _texts(given.get("allow")) for name in text.split(",")]
        for guard, equals, trigger in (text.partition("=") for text in allow):
            reject_unknown([guard], GUARDS, "--allow name")
            if equals and not (trigger and guard in _TRIGGER_GUARDS):
                raise InvalidOption(
                    f"only {' and '.join(_TRIGGER_GUARDS)} take a trigger's name, as in --allow NAME=TRIGGER"
                )
        method = str(given.get("method") or "auto")
        reject_unknown([method], METHODS, "--method")
        follow = tuple(text.strip() for text in _texts(given.get("follow")))
        return cls(
            method=method,
            name=check_name(given.get("name")),
            again=_switch(given, "again"),
            allow=tuple(allow),
            key=tuple(name for text in _texts(given.get("key")) for name in _columns(text)),
            table=None if given.get("table") is None else str(given["table"]),
            schemas=None if given.get("schemas") is None else str(given["schemas"]),
            cascade=_switch(given, "cascade") or bool(follow),
            follow=follow,
            keep_undo=_keep_undo(given.get("keep_undo")),
            after=_texts(given.get("after")),
            unordered=_switch(given, "unordered"),
            set=_settings(given.get("set")),
            pacing=pacing_texts(given),
        )


WHAT = {option.name: option.metadata for option in fields(Options) if option.metadata}


def check_name(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 200:
        raise InvalidOption(f"{name!r} cannot be a name; give one line of up to 200 characters")
    if name.strip().isdigit() or ":" in name:
        raise InvalidOption(
            f"the name {name!r} would read as an id; a name is not all digits and has no colon"
        )
    return name


def _keep_undo(value: object) -> float | None:
    if value is None:
        return None
    if (seconds := period("--keep-undo", value)) > _LONGEST_UNDO:
        raise InvalidOption(
            f"--keep-undo cannot be {value!r}: saved rows always expire, so give up to 3650d, or leave it out"
        )
    return seconds


def _switch(given: Mapping[str, Any], name: str) -> bool:
    if not isinstance(value := given.get(name, False), bool):
        raise InvalidOption(f"{name} cannot be {value!r}: give true or false")
    return value


def _texts(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    return tuple(map(str, value)) if isinstance(value, list | tuple | set | frozenset) else (str(value),)


def _columns(text: str) -> list[str]:
    names = [name.strip() for name in re.findall(r'(?:"[^"]*"|[^,])+', text)]
    if not names or not all(names):
        raise InvalidOption(f"--key cannot be {text!r}: give column names, such as tenant_id,id")
    return names


def _settings(value: object) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        value = [f"{name}={as_text(setting)}" for name, setting in value.items()]
    settings: dict[str, str] = {}
    for text in _texts(value):
        name, equals, setting = (part.strip() for part in text.partition("="))
        if not name or not equals:
            raise InvalidOption(f"--set cannot be {text!r}: write SETTING=VALUE, such as work_mem=256MB")
        quoted = re.fullmatch(r"'((?:[^']|'')*)'", setting)
        setting = quoted[1].replace("''", "'") if quoted else setting
        if settings.setdefault(name.lower(), setting) != setting:
            raise InvalidOption(
                f"--set {name.lower()} was given more than once, with different values; give it once"
            )
    return tuple(sorted(settings.items()))
