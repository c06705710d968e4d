"""Splits a script into its statements."""

import re

from bgops.errors import InvalidStatement
from bgops.statement import shape, tree

_LINE_END = re.compile(rb"\r\n?|\n")
_BARE_RETURN = re.compile(rb"\r(?!\n)")
# The comments that divide a file of goose, sql-migrate or dbmate.
_DIRECTION = re.compile(rb"--\s*(?:\+goose\s+|\+migrate\s+|migrate:)(up|down)\b", re.IGNORECASE)


def up_half(text: str) -> str:
    """Blanks out what would reverse a migration. The lines keep their numbers."""
    data = text.encode(errors="replace")
    if not _DIRECTION.search(data):
        return text
    shape.scanned(text)
    comments = (token.start for token in tree.scan(text) if token.token in tree.COMMENTS)
    markers = [found for start in comments if (found := _DIRECTION.match(data, start))]
    for marker, end in zip(markers, [*(each.start() for each in markers[1:]), len(data)], strict=False):
        if marker[1].lower() == b"down":
            data = data[: marker.start()] + re.sub(rb"[^\r\n]", b" ", data[marker.start() : end]) + data[end:]
    return data.decode()


def require_no_bare_return(text: str, file: str) -> None:
    """In a file, nothing tells whether such a character was meant, or is a line end that an editor has changed."""
    source = shape.scanned(text)
    for token in source.tokens:
        if token.kind in ("SCONST", "USCONST") and _BARE_RETURN.search(source.data, token.start, token.end):
            line = len(_LINE_END.findall(source.data, 0, token.start)) + 1
            raise InvalidStatement(
                f"the string at line {line} of {file} has a carriage return with no line feed; write it as E'\\r' if "
                "it is meant, or save the file with LF line ends"
            )


def split(text: str) -> list[tuple[int, str]]:
    """Each statement with the number of its first line. None of them is parsed."""
    source = shape.scanned(text)
    tokens = source.tokens
    ends, open_blocks = [], 0
    for place, token in enumerate(tokens):
        # A function's body between BEGIN ATOMIC and END has semicolons of its own.
        if (token.kind == "ATOMIC" and tokens[place - 1].kind == "BEGIN_P") or (
            open_blocks and token.kind == "CASE"
        ):
            open_blocks += 1
        elif open_blocks and token.kind == "END_P":
            open_blocks -= 1
        elif token.kind == "ASCII_59" and token.depth <= 0 and not open_blocks:
            ends.append(place)
    found, line, counted_to = [], 1, 0
    for before, end in zip([-1, *ends], [*ends, len(tokens)], strict=True):
        if statement := source.text(before + 1, end):
            start = tokens[before + 1].start
            line, counted_to = line + len(_LINE_END.findall(source.data, counted_to, start)), start
            found.append((line, statement))
    return found
