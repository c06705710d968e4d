"""`bgops registry ...`."""

from typing import Any

import click

from bgops import options
from bgops.cli.arguments import Target, connecting, declared, json_flag, pacing_options
from bgops.cli.queue import queue


@click.group()
def registry() -> None:
    """Mark a registry's items in bulk."""


def _add_marking(kind: str, about: str) -> None:
    @registry.command(kind, help=about)
    @click.argument("table")
    @declared(options.WHAT, but=("name", "again", "table", "unordered"))
    @pacing_options
    @json_flag
    @connecting
    def mark(target: Target, table: str, as_json: bool, **given: Any) -> None:
        from bgops.engine.requests import Marking

        chosen = options.Options.read(given | {"unordered": True})
        queue(Marking(kind, table), chosen, target.single(), as_json=as_json, remember=False)


_add_marking("resync", "Queue marking every item as pending sync, and print the operation's id.")
_add_marking(
    "reverify", "Queue marking every synced item as pending verification, and print the operation's id."
)

COMMANDS = [registry]
