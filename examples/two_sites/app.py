"""Start this once for each site, with the same DATABASE_URL and another SITE.

The table prefix keeps their events apart, and their locks too, though MariaDB's lock names are server-wide.
"""

import os

from flask import Flask

from scheduler.integrations.flask import HookCron

SITE = os.environ["SITE"]

app = Flask(__name__)
cron = HookCron(app, url=os.environ["DATABASE_URL"], table_prefix=f"{SITE}_cron_")


@cron.hook()
def rebuild_sitemap():
    print(f"{SITE}: rebuilding the sitemap in worker {os.getpid()}", flush=True)


@app.post("/publish")
def publish():
    # However many posts are published meanwhile, one rebuild is waiting.
    return {"event": cron.schedule(rebuild_sitemap, key="sitemap").id}, 202


@app.get("/")
def status():
    return {"site": SITE, "waiting": len(cron.events()), "runs": [run.status for run in cron.runs()]}
