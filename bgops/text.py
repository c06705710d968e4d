"""Text input and output: decoding users' files, and making text safe to print."""

import json
import re
from collections.abc import Sequence

from bgops.errors import InvalidOption

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_URL_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*@")
_KEYWORD_PASSWORD = re.compile(r"(password\s*=\s*)('(?:[^'\\]|\\.)*'|[^\s&]+)")
# These two stop at a quote, and the second needs two settings with no comma between them, so neither matches SQL.
_URL_IN_TEXT = re.compile(
    r"""(://[^\s:/'"]*:)[^\s/'"]*(?=@)|(://[^\s'"?]*\?(?:[^\s'"&]*&)*password=)[^\s'"&]+"""
)
_VALUE = r"""(?:'(?:[^'\\]|\\.)*'|[^\s'"]*[^\s'",])"""
_KEYWORDS = r"host|hostaddr|port|dbname|user|password|service|ssl\w+|connect_timeout|application_name"
_SETTING = rf"\b(?:{_KEYWORDS}) ?= ?{_VALUE}"
_SETTINGS_IN_TEXT = re.compile(rf"{_SETTING}(?: +{_SETTING})+")
_PASSWORD_SETTING = re.compile(rf"(password ?= ?){_VALUE}")
_COMMAND = re.compile(r"\b(bgops [a-z]+ )(\d+)(?![\w:])|\bbgops (?:(?:pause|resume) --all|install)\b")


def decode(data: bytes, source: str) -> str:
    """A file's text, with its own line ends. A legacy encoding is refused, as a guess could corrupt it."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidOption(f"{source} is not UTF-8 or UTF-16 text (line {line}); save it as UTF-8") from None
    return text.lstrip("\ufeff").removesuffix("\x1a")


def printable(text: str) -> str:
    """Escapes control characters, so that stored text cannot control a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int | None = None) -> str:
    line = printable(" ".join(text.split()))
    return line if width is None or len(line) <= width else line[: width - 3] + "..."


def redact(text: str) -> str:
    """Hides the password of any connection string that a message repeats."""
    return _KEYWORD_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))


def mask_connection_strings(text: str) -> str:
    """Like `redact`, but for text that may be SQL: it changes nothing outside a connection string."""
    text = _URL_IN_TEXT.sub(lambda match: f"{match[1] or match[2]}***", text)
    return _SETTINGS_IN_TEXT.sub(lambda match: _PASSWORD_SETTING.sub(r"\1***", match[0]), text)


def with_database(text: str, database: str) -> str:
    """Adds the database to the commands that a message suggests. A database does not know its own configured name."""
    return _COMMAND.sub(
        lambda match: f"{match[1]}{database}:{match[2]}" if match[2] else f"{match[0]} --database {database}",
        text,
    )


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
