"""Never run. Type checkers must report each line that ends in "wrong", and no other."""

from datetime import date, timedelta
from uuid import UUID, uuid4

from scheduler import EventSpec, Run, Scheduler, call
from scheduler.integrations.django.tasks import policies

cron = Scheduler()


@cron.hook
def send(order_id: int, *, locale: str = "en") -> None: ...


@cron.hook("invoice", retries=5, backoff=["1m", 60], rate="30/m", rate_by="lock_name", formerly="bill", on_failure=send)
async def invoice(customer: UUID, month: date) -> None: ...


@policies(every="daily", catch_up=True, isolate=True, timeout=timedelta(minutes=1))
def task(name: str) -> None: ...


@cron.on("failed", "timed_out")
def tell(run: Run) -> None: ...


async def right() -> None:
    send(1)
    cron.command("backup", ["tar", "c"], crontab="0 3 * * *", queue="slow")
    cron.schedule(call(send, 1, locale="de"), delay="1h", key="k", if_exists="replace", max_delay="2h")
    cron.schedule(send, [1], {"locale": "de"}, priority=0)
    cron.schedule("elsewhere", args=[1], at=0)
    await cron.aschedule(call(invoice, uuid4(), month=date(2030, 1, 1)), lock_name="customer:1")
    cron.schedule_many(send, ({"args": [n], "key": str(n)} for n in range(3)))
    events: list[EventSpec] = [{"kwargs": {"order_id": 1}, "delay": 5}]
    cron.schedule_many(send, events)
    cron.runs(send, status="failed")


async def mistaken() -> None:
    send("1")  # wrong
    task(1)  # wrong
    cron.schedule(call(send, "1"))  # wrong
    cron.schedule(call(send))  # wrong
    cron.schedule(call(send, 1, 2))  # wrong
    cron.schedule(call(send, 1, local="de"))  # wrong
    cron.schedule(call(send, 1, locale=None))  # wrong
    cron.schedule(call("send", 1))  # wrong
    cron.schedule(call(send, 1), dealy="1h")  # wrong
    cron.schedule(call(send, 1), key=1)  # wrong
    cron.schedule(call(send, 1), if_exists="update")  # wrong
    await cron.aschedule(call(invoice, "id", date(2030, 1, 1)))  # wrong
    await cron.aschedule(call(send, 1), dealy="1h")  # wrong
    await cron.aschedule(call(send, 1), if_exists="update")  # wrong
    cron.schedule_many(send, [{"arguments": [1]}])  # wrong
    cron.schedule_many(send, [], if_exists="update")  # wrong
    cron.hook(retires=3)  # wrong
    cron.hook("job", retries="3")  # wrong
    cron.hook(rate="1/s", rate_by="key")  # wrong
    cron.command("backup", "tar", isolate=True)  # wrong
    policies(retires=3)  # wrong
    policies(queue="slow")  # wrong
    cron.on("failure")  # wrong
    cron.runs(status="done")  # wrong
