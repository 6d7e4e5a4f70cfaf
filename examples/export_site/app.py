"""A page that starts an export, shows a bar, and offers the file. Run it with `flask run`."""

import csv
import time
from pathlib import Path

from flask import Flask, redirect, render_template_string, send_from_directory, url_for

from scheduler import Scheduler, current_run

ROWS = 200
FOLDER = Path("exports").resolve()
PAGE = """<!doctype html><title>Export</title>
{% if not ended %}<meta http-equiv="refresh" content="1">
<progress {% if progress %}value="{{ progress.done }}" max="{{ progress.total }}"{% endif %}></progress>
{% elif ended.result %}<a href="{{ url_for('download', name=ended.result) }}">Download</a>
{% else %}The export ended as {{ ended.status }}.{% endif %}"""

app = Flask(__name__)
cron = Scheduler()


@cron.hook(keep_result=True, retries=2)
def export_orders():
    run = current_run()
    FOLDER.mkdir(exist_ok=True)
    with open(FOLDER / f"orders-{run.id}.csv", "w", newline="") as file:
        for number in range(1, ROWS + 1):
            if run.cancelled:
                return None
            csv.writer(file).writerow([number, f"order {number}"])
            time.sleep(0.01)  # in place of a slow query
            run.progress(number, ROWS)
    return Path(file.name).name


@app.get("/")
def home():
    return '<!doctype html><title>Orders</title><form method="post" action="/exports"><button>Export</button></form>'


@app.post("/exports")
def start():
    return redirect(url_for("show", event_id=cron.schedule(export_orders).id), 303)


# A real site checks that the export belongs to the visitor, here and in download().
@app.get("/exports/<int(min=1):event_id>")
def show(event_id):
    runs = cron.runs(export_orders, event=event_id, limit=1)
    ended = cron.outcome(event_id) if runs else None
    return render_template_string(PAGE, ended=ended, progress=runs[0].progress if runs else None)


@app.get("/files/<name>")
def download(name):
    return send_from_directory(FOLDER, name, as_attachment=True)


cron.start()
