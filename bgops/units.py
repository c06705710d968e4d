"""Parses and formats numbers, durations and sizes. A parser's ValueError says what it accepts."""

import re
from decimal import Decimal

_LARGEST_COUNT = 10**15
_LONGEST = 100 * 365 * 86400

_GROUPED = r"[1-9]\d{0,2}(?:[, '\u00a0\u202f]\d{3})+"
_NUMBER = rf"(?:{_GROUPED}|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+"
_AMOUNT = re.compile(rf"\+?({_NUMBER})(e\+?\d\d?)?\s*([a-zµ]*)\s*")

_SECONDS = {
    name: seconds
    for names, seconds in (
        ("us µs", Decimal("0.000001")),
        ("ms msec msecs millisecond milliseconds", Decimal("0.001")),
        ("s sec secs second seconds", Decimal(1)),
        ("m min mins minute minutes", Decimal(60)),
        ("h hr hrs hour hours", Decimal(3600)),
        ("d day days", Decimal(86400)),
        ("w week weeks", Decimal(7 * 86400)),
    )
    for name in names.split()
}
# Powers of 1024 under either spelling, as in PostgreSQL's own settings.
_BYTES = {"b": 1, "bytes": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}
_MULTIPLES = {"": 1, "k": 1000, "m": 1000_000}


def _amounts(text: str) -> list[tuple[Decimal, str]]:
    """The numbers in the text, each with its unit; none unless they make up all of it."""
    rest = text.strip().lower()
    found = []
    while match := _AMOUNT.match(rest):
        found.append((Decimal(re.sub(r"[^\d.]", "", match[1]) + (match[2] or "")), match[3]))
        rest = rest[match.end() :]
    return [] if rest else found


def parse_duration(text: str) -> float:
    """Seconds. A bare number is refused: PostgreSQL would take it for milliseconds, Python for seconds."""
    amounts = _amounts(text)
    if amounts == [(Decimal(0), "")]:
        return 0.0
    if not amounts or any(unit not in _SECONDS for _, unit in amounts):
        raise ValueError("give a duration with its unit, such as 100ms, 30s or 2 min")
    seconds = float(sum(number * _SECONDS[unit] for number, unit in amounts))
    if seconds > _LONGEST:
        raise ValueError("give a duration under 100 years")
    return seconds


def parse_number(text: str) -> float:
    match _amounts(text):
        # In much of the world 10.000 is ten thousand.
        case [(_, "")] if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
            raise ValueError("the dot may mark thousands or a fraction; write 10_000 or 10.5")
        case [(number, unit)] if unit in _MULTIPLES and number * _MULTIPLES[unit] <= _LARGEST_COUNT:
            return float(number * _MULTIPLES[unit])
    raise ValueError("give a number such as 500 or 10_000")


def parse_count(text: str) -> int:
    number = parse_number(text)
    if not number.is_integer():
        raise ValueError("give a whole number such as 500 or 10_000")
    return int(number)


def parse_size(text: str) -> int:
    match _amounts(text):
        case [(number, unit)] if unit in _BYTES and number * _BYTES[unit] <= _LARGEST_COUNT:
            return int(number * _BYTES[unit])
    raise ValueError("give a size with its unit, such as 512kB or 20MB")


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour}h"
    return f"{hour}h {minute}m" if hour else f"{minute}m {second}s"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1024:
            return f"{size:.{int(unit != 'B')}f}".removesuffix(".0") + unit
        size /= 1024
    return f"{size:.1f}TB"
