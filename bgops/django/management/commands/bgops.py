"""`manage.py bgops`."""

import argparse
import sys
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from bgops import cli
from bgops.django import project


class Command(BaseCommand):
    help = "The bgops command, on the PostgreSQL databases in DATABASES."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        """Django has already acted on these two options. Every other word is for bgops, `--help` included."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        sys.exit(cli.main(parser.parse_known_args(argv[2:])[1], project.load_config))

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **_: Any) -> None:
        """For `call_command`."""
        if code := cli.main(args, project.load_config):
            raise CommandError(f"bgops exited with {code}; it has printed why", returncode=code)
