"""`bgops demo`."""

import click

from bgops.cli.output import say


@click.command()
@click.option(
    "--keep", is_flag=True, help="Leave the server up, and print how to connect and how to stop it."
)
def demo(keep: bool) -> None:
    """Show bgops at work on a throwaway PostgreSQL server. It touches none of your databases."""
    from bgops.demo.play import play

    play(say, keep=keep)


COMMANDS = [demo]
