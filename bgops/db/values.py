"""Prints values as text that reads back exactly."""

import re
from collections.abc import Iterable

# Under these, every type prints in a form that reads back exactly, whatever the reader's settings.
EXACT_TEXT = {"datestyle": "ISO", "intervalstyle": "iso_8601", "extra_float_digits": "3"}

# These print the same under any settings, and their cast to text loses nothing.
_PLAIN_TYPES = ("bigint", "int8", "integer", "smallint", "text", "uuid", "tid", "xid")
# For these too the cast is the output function, and is quicker than concat().
_CAST_BY_OUTPUT = re.compile(
    r"timestamp(\(\d\))? with(out)? time zone|(numeric|character varying)(\([\d,]+\))?|date|jsonb?|double precision"
)
_SHORT = re.compile(
    r"(small|big)int|int8|integer|boolean|uuid|date|[tx]id|double precision|time(stamp)?\b.* zone"
)


def is_short(type_name: str) -> bool:
    """Whether every value of the type prints in a few bytes."""
    return bool(_SHORT.fullmatch(type_name))


def as_text(value: str, type_name: str = "", *, has_exact_settings: bool = True) -> str:
    """SQL for a value as its type prints it. A cast to text can lose something, such as trailing spaces."""
    if type_name in _PLAIN_TYPES or (has_exact_settings and _CAST_BY_OUTPUT.fullmatch(type_name)):
        return f'{value}::text COLLATE "C"'
    if has_exact_settings:
        return f'CASE num_nulls({value}) WHEN 0 THEN concat({value}) END COLLATE "C"'
    return f'bgops.exact_text({value}) COLLATE "C"'


def as_texts(values: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(as_text, values))}]::text[]"
