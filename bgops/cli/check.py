"""`bgops check`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from bgops import config
from bgops.cli import output
from bgops.cli.arguments import Target, connecting, json_flag
from bgops.errors import InvalidOption

if TYPE_CHECKING:
    from bgops.check.findings import Finding


class _ConfigFirst(click.Command):
    """Reports a config that does not load as a finding. Every other command refuses to start with one."""

    def invoke(self, ctx: click.Context) -> Any:
        from bgops.check.findings import Finding, Level

        try:
            config.load(ctx.params["path"])
        except InvalidOption as error:
            return _print([Finding.of(None, "config", Level.FAILURE, str(error))], ctx.params["as_json"])
        return super().invoke(ctx)


@click.command(cls=_ConfigFirst)
@json_flag
@connecting
def check(target: Target, as_json: bool) -> int:
    """Find what would fail in every configured database, without changing anything."""
    from bgops.check import survey
    from bgops.check.findings import Finding, Level

    # A module may print as it is imported, which must not end up among the results.
    with redirect_stdout(sys.stderr):
        found = list(survey.findings(target.config, target.name, target.url, target.imports))
    return _print([Finding.of(None, "config", Level.OK), *found], as_json)


def _print(findings: Sequence["Finding"], as_json: bool) -> int:
    """Returns the exit code."""
    from bgops.check.findings import Level

    is_ok = all(finding.level is not Level.FAILURE for finding in findings)
    if as_json:
        output.say_json({"ok": is_ok, "findings": findings})
    else:
        for finding in findings:
            parts = (finding.database, finding.subject, finding.message)
            output.say(f"{finding.level:<9}{': '.join(filter(None, parts))}")
    return 0 if is_ok else output.NOT_DONE


COMMANDS = [check]
