"""Splits a script into its statements."""

from bgops.statement import shape


def split(text: str) -> list[tuple[int, str]]:
    """Each statement with the number of its first line. A single statement is returned as it is."""
    source = shape.checked(text)
    found, start = [], 0
    while start < len(source.tokens):
        places = list(source.level(start))
        # A stray closing bracket ends a level early. The parser reports that, so it gets the rest.
        stop = places[-1] + 1 if places else start
        if stop < len(source.tokens) and source.tokens[stop].depth < 0:
            stop = len(source.tokens)
        if stop > start:
            line = source.data.count(b"\n", 0, source.tokens[start].start) + 1
            found.append((line, source.text(start, stop)))
        start = stop + 1
    return found if len(found) > 1 else [(1, text)]
