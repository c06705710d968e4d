"""Refuses an option that takes one value and is given several. Click would silently use the last."""

import click

from bgops import options

# Scripts override these by adding them again. They change how the work is done, and never which work.
_LAST_ONE_WINS = {*map(options.flag, options.PACING), "--for", "--log-format", "--host", "--port"}


class CheckingGroup(click.Group):
    """Checks every command below it, so a new option is covered without asking."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing:
            _check(self, args)
        return super().resolve_command(ctx, args)


def _check(command: click.Command, words: list[str]) -> None:
    if isinstance(command, click.Group):
        if words and words[0] in command.commands:
            _check(command.commands[words[0]], words[1:])
        return
    declared = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    given = _every_value(declared, words)
    for option in declared:
        if option.is_flag or option.multiple or _LAST_ONE_WINS.intersection(option.opts):
            continue
        # The message leaves the values out, because a URL may hold a password.
        if len(set(given.get(option.name or "") or ())) > 1:
            raise click.UsageError(
                f"{'/'.join(option.opts)} was given more than once, with different values; "
                "give it once, or run the command once for each value."
            )


def _every_value(declared: list[click.Option], words: list[str]) -> dict[str, tuple[str, ...]]:
    """Parses the words as if every option could be repeated. Other mistakes are left to the real parse."""
    repeatable: list[click.Parameter] = [
        click.Option([*option.opts, option.name or ""], is_flag=option.is_flag, multiple=not option.is_flag)
        for option in declared
    ]
    parser = click.Command(None, params=repeatable, add_help_option=False)
    return parser.make_context(None, list(words), resilient_parsing=True, ignore_unknown_options=True).params
