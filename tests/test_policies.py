"""The names of policies and options, and the policies that concern other hooks."""

import asyncio
import dataclasses
import socket

import pytest

from scheduler import InvalidInput
from scheduler.app import services_of
from scheduler.domain.policies import HookPolicies, Repetition
from scheduler.domain.registry import Hook


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


def job():
    pass


def test_every_policy_has_a_field_of_hook():
    fields = {field.name for field in dataclasses.fields(Hook)}
    assert HookPolicies.__annotations__.keys() - fields == Repetition.__annotations__.keys()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda cron: cron.hook(retires=3), "'retires' is no policy .did you mean 'retries'"),
        (lambda cron: cron.hook(schedule="daily"), "'schedule' is no policy"),
        (lambda cron: cron.command("ls", "ls", isolate=True), "'isolate' is no policy"),
        (lambda cron: cron.schedule("job", dealy=3), "'dealy' is no option .did you mean 'delay'"),
        (lambda cron: cron.schedule("job", if_exist="keep"), "did you mean 'if_exists'"),
        (lambda cron: asyncio.run(cron.aschedule("job", retries=3)), "'retries' is no option"),
        (lambda cron: cron.hook(catch_up="yes"), "catch_up must be True or False"),
        (lambda cron: cron.hook(rate="1/s", rate_by="key"), 'rate_by must be "lock_name"'),
        (lambda cron: cron.hook(rate_by="lock_name")(job), "needs a rate"),
        (lambda cron: cron.hook(formerly=["old", 3]), "formerly must be text"),
        (lambda cron: cron.hook(formerly="job")(job), "a hook still has that name"),
        (lambda cron: cron.hook(formerly="old", on_failure="old")(job), "back to itself"),
    ],
)
def test_a_mistake_is_named(cron, use, message):
    with pytest.raises(InvalidInput, match=message):
        use(cron)
    assert not services_of(cron).registry.hooks
    assert cron.events() == []


def test_a_former_name_stands_for_the_hook(cron):
    cron.hook("new", formerly=["old", "older"])(job)
    assert [cron.schedule(name).hook for name in ("old", "older", "new", "other")] == ["new", "new", "new", "other"]


def test_a_name_is_one_hooks_whether_present_or_former(cron):
    cron.hook("new", formerly="old")(job)
    with pytest.raises(InvalidInput, match="'old' is the former name of hook 'new'"):
        cron.hook("old")(job)
    with pytest.raises(InvalidInput, match="cannot both be formerly 'old'"):
        cron.hook("other", formerly="old")(job)
    with pytest.raises(InvalidInput, match="a hook still has that name"):
        cron.hook("other", formerly="new")(job)


def test_alerts_cannot_go_round_through_a_former_name(cron):
    cron.hook("first", formerly="old", on_failure="second")(job)
    cron.hook("third", on_failure="old")(job)
    with pytest.raises(InvalidInput, match="back to itself"):
        cron.hook("second", on_failure="third")(job)


@pytest.mark.posix
def test_a_per_host_commands_former_name_is_this_hosts(cron):
    cron.command("new", "true", per_host=True, formerly="old")
    registry, host = services_of(cron).registry, socket.gethostname()
    assert registry.hooks[f"new@{host}"].formerly == (f"old@{host}",)
    assert registry.name_of("old") == registry.name_of(f"old@{host}") == f"new@{host}"
