"""An APScheduler that starts in every web worker. One decorator stops its duplicates."""

import os
import time
from pathlib import Path

from apscheduler.schedulers.background import BackgroundScheduler
from flask import Flask

from scheduler import Scheduler

SECONDS = int(os.environ.get("SECONDS_BETWEEN_REPORTS", "10"))
REPORTS = Path("reports.log")

app = Flask(__name__)
cron = Scheduler()


@cron.exclusive("report", once_per=SECONDS)  # Without this line, each worker sends every report.
def send_report():
    with REPORTS.open("a") as log:
        print(time.time(), file=log)


background = BackgroundScheduler()
background.add_job(send_report, "cron", second=f"*/{SECONDS}")
background.start()


@app.get("/reports")
def reports():
    return [float(line) for line in REPORTS.read_text().split()] if REPORTS.exists() else []
