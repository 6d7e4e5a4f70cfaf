"""For work that outgrows the web hosts: hookcron decides when, and Celery's workers do it."""

import os
from uuid import uuid4

from celery import Celery
from flask import Flask, request, url_for

from scheduler import InvalidInput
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
def hand_over(name, task_id):
    build_export.apply_async([name], task_id=task_id)


@app.post("/exports/<name>")
def ask(name):
    # Celery keeps a result by its task's id, so each export needs a new one. While one waits, the key returns that one.
    args = [name, str(uuid4())]
    try:
        event = cron.schedule(hand_over, args, key=f"export-{name}", delay=request.args.get("delay", "0s"))
    except InvalidInput as error:
        return {"error": str(error)}, 400
    return {"due_at": event.due_at, "result": url_for("result", task_id=event.args[1])}, 202


@app.get("/results/<task_id>")
def result(task_id):
    task = celery.AsyncResult(task_id)
    return {"state": task.state, "export": task.result if task.successful() else None}
