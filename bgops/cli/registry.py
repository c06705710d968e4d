"""`bgops registry ...`."""

from typing import Any

import click

from bgops import options
from bgops.cli import output
from bgops.cli.arguments import Target, connect, connecting, declared, json_flag, pacing_options
from bgops.cli.help import GroupedCommand
from bgops.cli.queue import queue


@click.group()
def registry() -> None:
    """Look at a registry's items, or mark them in bulk."""


def _add_marking(kind: str, about: str) -> None:
    @registry.command(kind, help=about, cls=GroupedCommand)
    @click.argument("table")
    @declared(options.WHAT, but=("name", "again", "table", "unordered"))
    @pacing_options
    @json_flag
    @connecting
    def mark(target: Target, table: str, as_json: bool, **given: Any) -> None:
        from bgops.planning.queueing import enqueue
        from bgops.planning.requests import Marking

        chosen, database = options.Options.read(given | {"unordered": True}), target.single()
        marking = Marking(kind, table)
        queue(
            target,
            [database],
            lambda connection, database: enqueue(connection, marking, chosen, database, remember=False),
            as_json=as_json,
        )


@registry.command()
@click.argument("table")
@json_flag
@connecting
def status(target: Target, table: str, as_json: bool) -> None:
    """Count a registry's items by state, and show the latest failures."""
    from bgops.registry.status import status as read_status

    with connect(target.single()) as connection:
        found = read_status(connection, table)
    if as_json:
        output.say_json(found)
        return
    pairs = [
        ("Table", found.table),
        ("Items", f"{found.items:,}"),
        ("Sync", ", ".join(f"{count:,} {state}" for state, count in found.state.items())),
        (
            "Verification",
            ", ".join(f"{count:,} {state}" for state, count in found.verification_state.items()),
        ),
        ("Marks", found.marks and f"{found.marks:,} that no runner has applied yet"),
    ]
    output.say(output.facts(pairs))
    if found.failures:
        rows = (
            [f["key"], f["step"], str(f["attempts"]), output.timestamp(f["retry_at"]), f["error"] or ""]
            for f in found.failures
        )
        output.say("\n" + output.table(["KEY", "FAILED", "TIMES", "NEXT TRY", "ERROR"], rows))


_add_marking("resync", "Queue marking every item as pending sync, and print the operation's id.")
_add_marking(
    "reverify", "Queue marking every synced item as pending verification, and print the operation's id."
)

COMMANDS = [registry]
