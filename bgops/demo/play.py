"""The demo from start to end."""

import os
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from bgops.demo.scenes import SCENES, Scene
from bgops.demo.stage import Stage
from bgops.embedded import Server, bundled_binaries
from bgops.errors import Error

Say = Callable[[str], None]


def play(say: Say, *, keep: bool, scenes: Sequence[Scene] = SCENES) -> None:
    """Runs the demo, and raises if the outcome is wrong. `keep` applies only if the demo succeeds."""
    binaries, databases = bundled_binaries(), dict.fromkeys(scene.database for scene in scenes)
    say(f"# Starting a throwaway PostgreSQL with the databases {', '.join(databases)}.")
    with _without_libpq_variables(), _ending_as_on_ctrl_c(), Server(binaries, {"fsync": "off"}) as server:
        stage = Stage(server, databases, say)
        stage.bgops("install")
        for scene in scenes:
            say(f"\n# {scene.about}")
            stage.execute(scene.database, f"{scene.setup}; ANALYZE")
            if scene.prelude:
                scene.prelude(stage)
            stage.bgops(*scene.command, "--database", scene.database)
        say("\n# Work all of it in short batches, as cron would.")
        stage.bgops("schedule", *(f"--import={module}" for scene in scenes for module in scene.imports))
        stage.bgops("list")
        _check(stage, scenes, say)
        if keep:
            say("\n# The server is still up. For the tutorial, point your shell at an empty database there:")
            say(shlex.join([".", str(stage.sandbox())]))
            say("# Look at what the demo did, connect to it, and stop it when you are done:")
            say(f"bgops list --config {shlex.quote(str(stage.config))}")
            say(shlex.join([str(server.bin / "psql"), stage.urls[scenes[0].database]]))
            say(server.keep())


def _check(stage: Stage, scenes: Sequence[Scene], say: Say) -> None:
    say("\n# Check the outcome with SQL.")
    verdicts = [
        (f"{scene.database}: {claim}", stage.is_true(scene.database, query))
        for scene in scenes
        for claim, query in scene.claims.items()
    ]
    for claim, is_true in verdicts:
        say(f"{'ok' if is_true else 'WRONG'}  {claim}")
    if not all(is_true for _, is_true in verdicts):
        raise Error("the demo's outcome is wrong, which is a fault in bgops; please report it")


@contextmanager
def _without_libpq_variables() -> Iterator[None]:
    """Hides the PG* variables, which describe the user's real server.

    Some of them, such as PGHOSTADDR, would override the host in a URL.
    """
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PG")}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _ending_as_on_ctrl_c() -> Iterator[None]:
    """Treats SIGTERM and SIGHUP like Ctrl-C, so that the server is stopped.

    The server is not a child of this process, so it would survive a kill or a closed terminal.
    """
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
