"""For work that outgrows the web hosts: hookcron decides when, and Celery's workers do it."""

import os

from celery import Celery
from flask import Flask, request

from scheduler import InvalidInput, current_run
from scheduler.integrations.flask import HookCron

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Flask(__name__)
cron = HookCron(app)
celery = Celery("exports", broker=REDIS_URL, backend=REDIS_URL)


@celery.task(name="build_export")
def build_export(name):
    return {"name": name, "pid": os.getpid()}


# The guard covers the hand-over, not the task. A retry may send it twice, so the task must bear repeating.
@cron.hook("export", retries=5, backoff="30s")
def hand_over(name):
    build_export.apply_async([name], task_id=current_run().key)


@app.post("/exports/<name>")
def ask(name):
    try:
        event = cron.schedule(hand_over, [name], key=f"export-{name}", delay=request.args.get("delay", "0s"))
    except InvalidInput as error:
        return {"error": str(error)}, 400
    return {"due_at": event.due_at}, 202


@app.get("/exports/<name>")
def export(name):
    task = celery.AsyncResult(f"export-{name}")
    return {"state": task.state, "export": task.result if task.successful() else None}
