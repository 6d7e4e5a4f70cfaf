"""Six hours in the life of a shop, for the browser's tests and the manual's picture."""

import random

from scheduler.app import services_of
from scheduler.domain.times import SECOND
from scheduler.store.leases import LeaseKey
from tests.web.dashboard.visitor import add_runs, run_row

NOW = 1_773_151_920  # 2026-03-10 14:12 UTC
TRACEBACK = """Traceback (most recent call last):
  File "/srv/shop/jobs/stock.py", line 41, in import_stock
    for row in supplier.fetch(since=last_import()):
  File "/srv/shop/supplier.py", line 88, in fetch
    response.raise_for_status()
requests.exceptions.HTTPError: 502 Server Error: Bad Gateway"""


def fill(cron):
    """The scheduler's clock should say NOW."""
    dice, rows, top = random.Random(4), [], NOW - 720
    outage = (top - 4 * 3600 + 900, top - 3 * 3600 - 600)

    def recurring(hook, every, seconds, outcomes=None, **policies):
        cron.hook(hook, **policies)(lambda: None)
        free, due = 0, top - 7 * 3600
        while (started := max(outage[1] if outage[0] < due < outage[1] else due, free) + dice.uniform(0, 2)) < NOW:
            outcome = {"seconds": seconds * dice.uniform(0.7, 1.3), **(outcomes or {}).get((top - due) // 60, {})}
            free = started + outcome["seconds"]
            outcome["seconds"] = None if free > NOW else outcome["seconds"]
            rows.append(run_row(hook, started, late=started - due, host=f"web-{dice.randint(1, 3)}", **outcome))
            due += (int(started - due) // every + 1) * every
        cron.schedule(hook, at=due, every=every)

    failed = {"status": "failed", "error": TRACEBACK, "seconds": 30}
    crashed = {"status": "crashed", "error": "Its holder, web-2 (pid 4242), fell silent.", "seconds": 140}
    recurring("cache.warm", 300, 20)
    recurring("feeds.refresh", 900, 170, {135: crashed, 45: {"status": "cancelled"}})
    recurring("i18n.resync", 3600, 1500, {120: {"seconds": 4300}, 0: {"seconds": 1500}})
    recurring("search.reindex", 1800, 420, {300: {"status": "timed_out", "seconds": 1200}})
    recurring("stock.import", 1200, 200, dict.fromkeys((0, 20, 40, 60, 80), failed))
    cron.hook("newsletter")(lambda: None)
    cron.schedule("newsletter", crontab="0 9 * * mon-fri")
    rows.append(run_row("newsletter", top - 5 * 3600 + 1, 840, 1))
    cron.hook("order.remind", retries=3)(lambda order_id: None)
    for order in range(1040, 1085):
        started = NOW - dice.uniform(60, 6 * 3600)
        if not outage[0] < started < outage[1]:
            rows.append(run_row("order.remind", started, 0.4, 0.7, args=f"[{order}]", event_key=f"order:{order}"))
        cron.schedule("order.remind", [order + 100], at=NOW + dice.randint(200, 86_400), key=f"order:{order + 100}")
    add_runs(cron, sorted(rows, key=lambda row: row["started_at"]))
    store, holder = services_of(cron).store, next(row for row in rows if row["finished_at"] is None)
    with store.session() as session:
        store.leases.take(
            session, [LeaseKey(holder["hook"], 0, holder["token"])], holder["host"], holder["pid"], 3600 * SECOND
        )
        store.hooks.mark_seen(session, services_of(cron).registry.hooks, NOW * SECOND, 0)
