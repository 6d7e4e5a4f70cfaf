"""Prints a line for each public name, argument, flag and route of the `scheduler` that it imports."""

import dataclasses
import importlib
import inspect
import typing

import click
import django
from django.conf import settings

settings.configure(INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"])
django.setup()

# None stands for the module's __all__.
MODULES = {
    "scheduler": None,
    "scheduler.web": None,
    "scheduler.wp": None,
    "scheduler.locks": ["Lock", "HeldLock"],
    "scheduler.testing": ["Sandbox", "hookcron"],
    "scheduler.integrations.asgi": ["running"],
    "scheduler.integrations.flask": ["HookCron"],
    "scheduler.integrations.django": ["cron", "fence", "with_lifespan", "Middleware"],
    "scheduler.integrations.django.tasks": None,
    "scheduler.integrations.django.urls": ["urlpatterns"],
}
MADE_BY_HOOKCRON = ("CurrentRun", "Sandbox")  # Their constructors are not public.


def arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            print(f"{name}({'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'})")
            if typing.get_origin(parameter.annotation) is typing.Unpack:
                for option in typing.get_args(parameter.annotation)[0].__annotations__:
                    print(f"{name}({option}={10 if option == 'priority' else None})")  # A TypedDict has no defaults.
        elif parameter.name != "self":
            if parameter.kind is not parameter.KEYWORD_ONLY:
                print(f"{name}({parameter.name} at {position})")
            if parameter.default is not parameter.empty:
                print(f"{name}({parameter.name}={parameter.default!r})")
            elif parameter.kind is parameter.KEYWORD_ONLY:
                print(f"{name}({parameter.name})")


def members(name, kind):
    for base in kind.__mro__[1:-1]:
        if not base.__name__.startswith("_"):
            print(f"{name} is a {base.__name__}")
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            print(f"{name}.{field.name}")
    elif inspect.isfunction(kind.__init__) and kind.__name__ not in MADE_BY_HOOKCRON:
        arguments(name, kind.__init__)
    for member, value in vars(kind).items():
        if not member.startswith("_"):
            print(f"{name}.{member}")
            if inspect.isfunction(value):
                arguments(f"{name}.{member}", value)


def commands(name, command):
    print(name)
    for parameter in command.params:
        choices = getattr(parameter.type, "choices", ())
        if isinstance(parameter, click.Option):
            for flag in [*parameter.opts, *parameter.secondary_opts]:
                print(name, flag)
                for choice in choices:
                    print(name, flag, choice)
        else:
            print(name, parameter.name.upper())
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            commands(f"{name} {child}", command.get_command(context, child))


for module_name, names in MODULES.items():
    module = importlib.import_module(module_name)
    for short in names or module.__all__:
        value, name = getattr(module, short), f"{module_name}.{short}"
        print(name)
        if inspect.isclass(value):
            members(name, value)
        elif inspect.isfunction(value):
            arguments(name, value)

commands("hookcron", importlib.import_module("scheduler.cli").main)

for rule in importlib.import_module("scheduler.web.router").ROUTES:
    for method in rule.methods:
        print(method, rule.rule)
