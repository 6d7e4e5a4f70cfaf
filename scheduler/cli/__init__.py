"""The ``hookcron`` command."""

import importlib
from typing import Any

import click

from scheduler.cli.application import Application, CrontabApplication
from scheduler.cli.output import Exit, fail
from scheduler.errors import SchedulerError
from scheduler.system.platforms import use_utf8_output
from scheduler.system.signals import run_under_init

# Each command's module is imported only when it is used, so that a tick starts fast.
_MODULES = {
    "check": "check",
    "migrate": "store",
    "serve": "serve",
    "tick": "triggers",
    "work": "triggers",
    "event": "events",
    "schedule": "schedules",
    "runs": "runs",
    "failures": "failures",
    "groups": "events",
    "pause": "pausing",
    "resume": "pausing",
    "lock": "locking",
    "export": "store",
    "import": "store",
}


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # Else on Windows click would expand *, ~ and %NAME% in an event's arguments, even quoted ones.
        return super().main(*args, **{"windows_expand_args": False, **options})

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            import difflib

            # WP-CLI's name for check is test.
            close = difflib.get_close_matches("check" if cmd_name == "test" else cmd_name.lower(), _MODULES, 1)
            if close and not ctx.resilient_parsing:
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {close[0]!r}?")
            return None
        module = importlib.import_module(f"scheduler.cli.{_MODULES[cmd_name]}")
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        use_utf8_output()
        try:
            return super().invoke(ctx)
        except SchedulerError as error:
            raise fail(str(error), Exit.of(error)) from None


@click.group("hookcron", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--app",
    envvar="HOOKCRON_APP",
    default="jobs:cron",
    show_default=True,
    show_envvar=True,
    metavar="MODULE[:NAME]",
    help="The Scheduler, imported from the working directory. Not for manage.py or flask.",
)
@click.option(
    "--crontab", metavar="FILE", help="Run this crontab's lines in place of an app. The store is in HOOKCRON_URL."
)
@click.version_option(package_name="hookcron")
@click.pass_context
def main(ctx: click.Context, app: str, crontab: str | None) -> None:
    """Run and manage scheduled hooks: each event once, each hook alone.

    \b
    Examples:
      hookcron --app mysite.jobs:cron tick
      hookcron --crontab /srv/site/crontab tick
    """
    if ctx.invoked_subcommand in ("work", "serve"):
        run_under_init()  # Before the app is imported, if we can.
    app_is_named = ctx.get_parameter_source("app") is click.core.ParameterSource.COMMANDLINE
    # A framework's own command passes in the Application that it has set up.
    if crontab is not None and (ctx.obj or app_is_named):
        raise fail("--crontab takes the place of an app: use it with the hookcron command, and without --app")
    if ctx.obj and app_is_named:
        raise fail("this command always uses the project's own Scheduler: leave --app out")
    ctx.obj = ctx.obj or (Application(app) if crontab is None else CrontabApplication(crontab, ctx.invoked_subcommand))
