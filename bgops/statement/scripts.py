"""Splits a script into its statements."""

import re

from bgops.statement import shape

_LINE_END = re.compile(rb"\r\n?|\n")


def split(text: str) -> list[tuple[int, str]]:
    """Each statement with the number of its first line. None of them is parsed."""
    source = shape.scanned(text)
    tokens = source.tokens
    ends = [place for place, token in enumerate(tokens) if token.kind == "ASCII_59" and token.depth <= 0]
    found, line, counted_to = [], 1, 0
    for before, end in zip([-1, *ends], [*ends, len(tokens)], strict=True):
        if statement := source.text(before + 1, end):
            start = tokens[before + 1].start
            line, counted_to = line + len(_LINE_END.findall(source.data, counted_to, start)), start
            found.append((line, statement))
    return found
