"""``manage.py hookcron``: the whole command line, on the project's Scheduler."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from typing import Any, TextIO

import click
from django.core.management.base import BaseCommand, CommandError, CommandParser

from scheduler.cli import main
from scheduler.cli.application import Application
from scheduler.integrations.django.project import cron, import_site


class Command(BaseCommand):
    help = "Run and manage scheduled hooks."
    requires_system_checks = ()

    def __init__(self, stdout: TextIO | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(stdout, *args, **kwargs)
        self._given_stdout = stdout  # self.stdout would end each write with a newline.

    def run_from_argv(self, argv: list[str]) -> None:
        """Django has acted on its own two options by now. All the rest is click's, --help and -v too."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _, args = parser.parse_known_args(argv[2:])
        import_site()
        main(args, prog_name=f"{os.path.basename(argv[0])} hookcron", obj=Application(cron))

    def print_help(self, prog_name: str, subcommand: str) -> None:
        """For ``manage.py help hookcron``."""
        self.run_from_argv([prog_name, subcommand, "--help"])

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """For ``call_command``, which expects errors to be raised."""
        import_site()
        try:
            with redirect_stdout(options.get("stdout") or self._given_stdout or sys.stdout):
                status = main(args, prog_name="hookcron", obj=Application(cron), standalone_mode=False)
        except click.ClickException as error:
            raise CommandError(error.format_message(), returncode=error.exit_code) from None
        if status:
            raise CommandError(f"hookcron {' '.join(args[:1])} ended with status {status}", returncode=status)
