"""Lists the commands, and each one's options, under headings in `--help`."""

from typing import Any

import click

from bgops.cli.repeats import CheckingGroup
from bgops.options import HEADINGS

COMMAND_GROUPS = {
    "Start here": ("demo", "install", "plan", "run", "undo"),
    "See what is happening": ("list", "show", "wait", "verify", "changes", "web"),
    "Steer an operation": ("pause", "resume", "cancel", "retry", "tune"),
    "Queue work, and run the queue": ("enqueue", "schedule", "finalize", "check", "metrics", "uninstall"),
    "Only for registries and reconcilers": ("registry", "reconcile"),
}


class Commands(CheckingGroup):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in COMMAND_GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{name:<9}", self.commands[name].get_short_help_str(90)) for name in names]
                )


class GroupedOption(click.Option):
    def __init__(self, *args: Any, heading: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.heading = heading


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {heading: [] for heading in (*HEADINGS, "Other options")}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups[getattr(parameter, "heading", "Other options")].append(record)
        for heading, records in groups.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
