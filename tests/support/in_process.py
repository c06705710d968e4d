"""The bgops command inside the test's own process, which saves the start of an interpreter."""

import io
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from importlib import invalidate_caches
from pathlib import Path
from unittest import mock

from tests.support.commands import as_bytes, outcome

_COMMAND_GROUPS = {"registry"}


def run(
    args: Sequence[object], url: str, folder: Path, env: Mapping[str, str], stdin: str | bytes | None
) -> subprocess.CompletedProcess[str]:
    from bgops.cli import main

    argv = _with_url([str(arg) for arg in args], url)
    stdout, stderr = _stream(), _stream()
    with (
        chdir(folder),
        importing_from(folder),
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.multiple(sys, stdin=_stream(as_bytes(stdin)), stdout=stdout, stderr=stderr),
    ):
        code = main(argv)
    return outcome(argv, code, stdout.buffer.getvalue(), stderr.buffer.getvalue())


def forget_warnings() -> None:
    """bgops gives this warning once in a process for each URL, and a later test may get the same URL."""
    from bgops.reconciler.sweep import _warn_once

    _warn_once.cache_clear()


def _with_url(argv: list[str], url: str) -> list[str]:
    names_its_database = any(arg.partition("=")[0] in {"--url", "--config"} for arg in argv)
    words = 2 if argv and argv[0] in _COMMAND_GROUPS else 1
    if names_its_database or len(argv) < words or argv[words - 1].startswith("-"):
        return argv
    return [*argv[:words], "--url", url, *argv[words:]]


def _stream(content: bytes = b"") -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", write_through=True)


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Modules in `folder` are forgotten afterwards, as another test may have its own of the same name."""
    loaded = set(sys.modules)
    invalidate_caches()
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            yield
    finally:
        for name in set(sys.modules) - loaded:
            if Path(getattr(sys.modules[name], "__file__", None) or "").is_relative_to(folder):
                del sys.modules[name]
