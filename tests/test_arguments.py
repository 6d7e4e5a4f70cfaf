"""``call``, and arguments that come back by their parameter's annotation."""

import asyncio
import functools
import json
import subprocess
import sys
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NewType
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field

from scheduler import InvalidInput, call, current_run
from scheduler.domain.arguments import load_arguments
from scheduler.domain.registry import Registry
from tests.cli.commands import hookcron

if TYPE_CHECKING:
    from uuid import UUID as Unknown

ID, OTHER = UUID(int=1), UUID(int=2)
CustomerId = NewType("CustomerId", UUID)
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


class Plan(Enum):
    FREE = "free"


class Level(IntEnum):
    HIGH = 3


@dataclass(frozen=True)
class Line:
    price: Decimal
    plan: Plan = Plan.FREE
    when: datetime | None = None


@dataclass(frozen=True)
class DiscountedLine(Line):
    discount: int = 5


@dataclass
class Bag:
    thing: Any = field(default=None)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    order_id: UUID = Field(alias="orderId")
    lines: list[Line] = []

    @computed_field
    def count(self) -> int:
        return len(self.lines)


class Login(BaseModel):
    password: SecretStr


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


def taking(annotation, got):
    def job(value):
        got.append(value)

    job.__annotations__["value"] = annotation
    return job


VALUES = [
    (UUID, ID, str(ID)),
    ("UUID | None", ID, str(ID)),
    (CustomerId, ID, str(ID)),
    (date, date(2030, 1, 2), "2030-01-02"),
    (time, time(7, 30), "07:30:00"),
    (timedelta, timedelta(hours=1), "PT1H"),
    (datetime, datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=5, minutes=30))), "2030-01-02T00:00:00+05:30"),
    (Annotated[Decimal, "money"], Decimal("1.10"), "1.10"),
    (Plan, Plan.FREE, "free"),
    (Level, Level.HIGH, 3),
    (Line, Line(Decimal("1.10")), {"price": "1.10", "plan": "free", "when": None}),
    (Order, Order(orderId=ID), {"order_id": str(ID), "lines": []}),
    (tuple[UUID, int], (ID, 1), [str(ID), 1]),
    (set[UUID], {OTHER, ID}, [str(ID), str(OTHER)]),
    (set[UUID], set(), []),
    (dict[date, list[Decimal]], {date(2030, 1, 2): [Decimal("0.50")]}, {"2030-01-02": ["0.50"]}),
]


@pytest.mark.parametrize("registered", [True, False], ids=["registered", "elsewhere"])
def test_a_value_is_stored_as_plain_json_and_comes_back_equal(cron, registered):
    for number, (annotation, value, stored) in enumerate(VALUES):
        name, got = f"job{number}", []
        if registered:
            cron.hook(name)(taking(annotation, got))
        assert cron.schedule(name, [value]).args == [stored]
        cron.schedule_many(name, [{"kwargs": {"value": value}}])
        if not registered:
            cron.hook(name)(taking(annotation, got))
        cron.run_due()
        assert got == [value, value], cron.runs(name)
        assert type(got[0]) is type(value)
        assert isinstance(value, set) or str(got[0]) == str(value)
        assert cron.runs(name)[-1].args == [stored]


@given(st.decimals(allow_nan=False, allow_infinity=False), st.datetimes(timezones=st.none() | st.just(UTC)))
def test_any_decimal_and_time_come_back_as_they_were(price, when):
    registry = Registry()
    registry.add("job", taking(Line, []), 10, {})
    _, texts = registry.dump_arguments("job", [Line(price, when=when)], None)
    (line,), _ = registry.hooks["job"].callbacks[0].annotations.restore(*load_arguments(*texts))
    assert (str(line.price), str(line.when)) == (str(price), str(when))


def test_a_time_in_the_hour_that_a_zone_repeats_keeps_its_offset(cron):
    cron.hook("job")(taking(list[Line], got := []))
    cron.schedule("job", [[Line(Decimal(1), when=REPEATED_HOUR)]])
    cron.run_due()
    assert got[0][0].when.isoformat() == "2030-10-27T02:30:00+01:00"


def test_call_stands_for_the_hook_and_its_arguments(cron):
    got = []

    @cron.hook("mail")
    async def send(first: UUID, /, *more: date, function: Plan = None, **amounts: Decimal):
        got.append((first, more, function, amounts, current_run().args[0]))

    cron.schedule(call(send, ID, date(2030, 1, 2), function=Plan.FREE, net=Decimal(1)), key="k")
    asyncio.run(cron.aschedule(call(send, OTHER, function=None)))
    cron.run_due()
    assert got == [
        (ID, (date(2030, 1, 2),), Plan.FREE, {"net": Decimal(1)}, str(ID)),
        (OTHER, (), None, {}, str(OTHER)),
    ]
    with pytest.raises(InvalidInput, match="holds the arguments"):
        cron.schedule(call(send, ID), [ID])
    with pytest.raises(InvalidInput, match="takes a hook's function"):
        call("mail", ID)
    with pytest.raises(InvalidInput, match="do not fit"):
        cron.schedule(call(send))


def test_events_are_found_and_cancelled_by_the_value_or_its_json(cron):
    cron.hook("job")(taking(UUID, []))
    first, second = cron.schedule("job", [ID]), cron.schedule("job", [str(OTHER)])
    assert cron.events("job", args=[str(ID)]) == cron.events("job", args=[ID]) == [first]
    assert cron.cancel("job", args=[ID]) == 1
    assert cron.events() == [second]


def test_the_command_line_gives_and_shows_plain_json(cron):
    cron.hook("job")(taking(date, got := []))
    hookcron(cron, "event", "schedule", "job", "now", "--0=2030-01-02")
    cron.run_due()
    assert got == [date(2030, 1, 2)]
    assert json.loads(hookcron(cron, "runs", "list", "--format=json", "--fields=args").stdout)[0]["args"] == [
        "2030-01-02"
    ]


def test_each_callback_gets_the_value_by_its_own_annotation(cron):
    got = []
    for annotation in (UUID, str, "Unknown", UUID):
        cron.hook("job")(taking(annotation, got))
    cron.schedule("job", [ID])
    cron.run_due()
    assert got == [ID, str(ID), str(ID), ID]


def test_an_annotation_that_cannot_be_resolved_leaves_only_its_own_value_alone(cron):
    got = []

    @cron.hook
    def job(first: "Unknown", second: "UUID"):
        got.extend([first, second])

    cron.schedule(job, [str(ID), ID])
    cron.run_due()
    assert got == [str(ID), ID]


def test_annotations_are_seen_through_decorators_partials_and_instances(cron):
    got = []

    def supplying(*own):
        return lambda function: functools.wraps(function)(lambda *args, **kwargs: function(*own, *args, **kwargs))

    def job(customer: "UUID", number: int):
        got.append(customer)

    def with_session(now: datetime, number: int, customer: "UUID"):
        got.append((number, customer))

    class Job:
        def __call__(self, customer: "UUID", number: int):
            got.append(customer)

    for number, function in enumerate([supplying()(job), functools.partial(job), Job(), Job().__call__]):
        cron.hook("job", priority=number)(function)
    cron.hook("supplied")(supplying(None)(with_session))
    cron.schedule("job", [ID, 1])
    cron.run_due()
    cron.schedule("supplied", [1], {"customer": ID})
    cron.run_due()
    assert got == [ID, ID, ID, ID, (1, ID)]


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (UUID, "seven", "parameter 'value' does not fit its annotation: Input should be a valid UUID"),
        (Line, {"price": "much"}, r"does not fit its annotation at \['price'\]"),
        (date, REPEATED_HOUR, "does not fit"),
        (str, ID, "is of type UUID.*annotate the parameter"),
        ("Unknown", ID, "exists at run time"),
        (tuple[int, int], (1, 2), "is of type tuple"),
        (str | date, date(2030, 1, 2), "would not come back equal"),
        (Line, DiscountedLine(Decimal(1)), "would not come back equal"),
        (Bag, Bag(date(2030, 1, 2)), "would not come back equal"),
        (Login, Login(password="hunter2"), "would not come back equal"),
        (None, [Login(password="hunter2")], "would not come back equal"),
        (None, Bag(object()), "holds a value of type object"),
        (None, Bag(float("nan")), "JSON cannot carry"),
        (None, Bag("x" * 2**20), "limit"),
        (None, [ID] * 2**21, "limit"),
        (None, {1, 2}, "is of type set"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_value_that_would_not_come_back_is_refused(cron, annotation, value, message):
    if annotation is not None:
        cron.hook("job")(taking(annotation, []))
    with pytest.raises(InvalidInput, match=message):
        cron.schedule("job", [value])
    assert cron.events() == []


def test_a_value_that_holds_itself_is_refused(cron):
    value = [ID]
    value += [value, value]
    with pytest.raises(InvalidInput, match="Circular"):
        cron.schedule("job", [value])


def test_a_stored_value_that_no_longer_fits_fails_the_run_for_good(cron):
    cron.schedule("job", [{"cost": "private"}])
    cron.hook("job", retries=3, backoff=0, on_failure="alert")(taking(Line, got := []))
    cron.run_due()
    (run,) = cron.runs("job")
    assert (run.status, got, [event.hook for event in cron.events()]) == ("failed", [], ["alert"])
    assert "parameter 'value' does not fit its annotation at ['price']: Field required" in run.error
    assert "private" not in run.error


def python(code, folder):
    (folder / "app.py").write_text(code)
    done = subprocess.run([sys.executable, "app.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_django_model_is_refused_and_other_hooks_do_not_import_pydantic(tmp_path):
    code = """
import sys, django, django.conf, scheduler.cli
django.conf.settings.configure(INSTALLED_APPS=["django.contrib.contenttypes"])
django.setup()
from django.contrib.contenttypes.models import ContentType
cron = scheduler.Scheduler("sqlite:///store.db")

@cron.hook
def job(number: int, kinds: list[ContentType] | None = None): ...

cron.schedule(job, [1])
assert cron.run_due().succeeded == 1
assert not [name for name in sys.modules if name.startswith("pydantic")]
for hook in (job, "elsewhere"):
    try:
        cron.schedule(hook, [1, [ContentType(id=1)]])
    except scheduler.InvalidInput as error:
        print(error)
"""
    assert python(code, tmp_path).count("args[1][0] is of type ContentType, a Django model") == 2
