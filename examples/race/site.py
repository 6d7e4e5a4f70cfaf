"""The site: the hooks of ``jobs``, two more that keep the triggers busy, and one page."""

import time

from examples.race import journal
from jobs import cron
from scheduler.web import WSGIMiddleware


@cron.hook("refresh_cache", every="1s")
def refresh_cache():
    time.sleep(0.1)


@cron.hook("order_remind")
def remind(order_id):
    time.sleep(0.05)


# A hook's callbacks run by priority, so these two go around each job.
for hook in ("site_i18n_resync_batch", "subscribers_import", "newsletter", "refresh_cache", "order_remind"):
    cron.hook(hook, priority=0)(journal.note_start)
    cron.hook(hook, priority=100)(journal.note_end)


def home(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"Welcome\n"]


app = WSGIMiddleware(home, cron)
