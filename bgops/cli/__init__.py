"""The `bgops` command. Commands import what they need when they run, so that `--help` is quick."""

import re
import sys
from collections.abc import Callable, Sequence

import click

from bgops.cli import (
    check,
    demo,
    install,
    look,
    plan,
    queue,
    registry,
    schedule,
    show,
    startup,
    steer,
    streams,
    undo,
    verify,
    web,
)
from bgops.cli.help import Commands
from bgops.cli.output import INTERRUPTED, complain, exit_code
from bgops.config import Config
from bgops.errors import Error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="bgops")
def bgops() -> None:
    """Run a big UPDATE, DELETE or migration file on a live PostgreSQL database, in small, paced, resumable steps."""


for _module in (demo, install, check, plan, queue, schedule, look, show, steer, undo, verify, registry, web):
    for _command in _module.COMMANDS:
        bgops.add_command(_command)


def main(argv: Sequence[str] | None = None, load_config: Callable[[str | None], Config] | None = None) -> int:
    if argv is None:
        startup.postpone_gc()
        streams.protect()
    # A statement may open with a comment, and would then look like an option.
    arguments = [
        f" {word}" if re.match(r"--[^=\n]*\s", word) else word
        for word in (sys.argv[1:] if argv is None else argv)
    ]
    try:
        code = int(bgops.main(arguments, "bgops", standalone_mode=False, obj=load_config) or 0)
        # Click prints the help and the version itself.
        streams.require_output()
        return code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        complain(error.format_message() + (f" See: {context.command_path} --help" if context else ""))
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except Error as error:
        # A reader such as `head` leaves on purpose.
        if not (isinstance(error, streams.OutputLost) and error.reader_has_left):
            complain(str(error))
        return exit_code(error)
