"""Finds the semicolons and parameters in SQL text, because asyncpg takes one statement and numbers its values."""

import re
from collections.abc import Callable, Iterator

_TOKEN = re.compile(
    r"""[eE]'(?:[^'\\]|\\.|'')*'  |  '[^']*'  |  "[^"]*"  |  --[^\n\r]*  |  /\*
        |  (\$(?:[^\W\d]\w*)?\$).*?\1  |  \$\d+  |  \w[\w$]*  |  ;""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")


def _tokens(text: str) -> Iterator[re.Match[str]]:
    place = 0
    while token := _TOKEN.search(text, place):
        place, depth = token.end(), int(token[0] == "/*")
        while depth and (mark := _COMMENT_MARK.search(text, place)):
            place, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        if not token[0].startswith(("--", "/*")):
            yield token


def statements(text: str) -> Iterator[str]:
    start, is_empty = 0, True
    for token in _tokens(text):
        if token[0] != ";":
            is_empty = False
            continue
        if not is_empty:
            yield text[start : token.start()]
        start, is_empty = token.end(), True
    if not is_empty:
        yield text[start:]


def replace_parameters(text: str, replacement: Callable[[int, str], str]) -> str:
    """`replacement` is given each parameter's number and the start of the text after it."""
    parts, start = [], 0
    for token in _tokens(text):
        if re.fullmatch(r"\$\d+", token[0]):
            rest = text[token.end() : token.end() + 40]
            parts += [text[start : token.start()], replacement(int(token[0][1:]), rest)]
            start = token.end()
    return "".join([*parts, text[start:]])
