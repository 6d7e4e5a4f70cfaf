"""`tick`, `work` and `serve` as Windows processes."""

import json
import re
import sys
from urllib.request import Request, urlopen

import pytest
from filelock import FileLock

from tests.support.waiting import wait_until

pytestmark = pytest.mark.windows

GATED = """
    @cron.hook("job")
    def job(number):
        print("running")
        while not os.path.exists("gate"):
            time.sleep(0.05)
"""


@pytest.mark.parametrize("trigger", ["tick", "work"])
def test_ctrl_c_stops_the_claiming_and_lets_the_run_end(cron, write_app, command, press_ctrl_c, tmp_path, trigger):
    write_app(GATED)
    cron.schedule_many("job", [{"args": [1]}, {"args": [2]}])
    process = command(trigger)
    process.wait_for_output("running", 60)
    press_ctrl_c(process)
    process.wait_for_output("stopping once")
    (tmp_path / "gate").touch()
    assert process.wait(60) == 0
    assert [run.status for run in cron.runs()] == ["succeeded"]
    assert len(cron.events()) == 1


def test_a_second_ctrl_c_stops_at_once(cron, write_app, command, press_ctrl_c):
    write_app(GATED)
    cron.schedule("job", [1])
    process = command("work")
    process.wait_for_output("running", 60)
    press_ctrl_c(process)
    process.wait_for_output("stopping once")
    press_ctrl_c(process)
    process.wait(60)
    assert [run.status for run in cron.runs()] == ["running"]


def test_a_stuck_run_ends_its_process_and_all_that_it_started(cron, write_app, command, tmp_path):
    (tmp_path / "orphan.py").write_text(
        "import filelock, time\n"
        "with filelock.FileLock('orphan.lock'):\n    open('locked', 'w').close()\n    time.sleep(120)"
    )
    source = """
        subprocess_of_a_subprocess = "import subprocess, sys; subprocess.Popen([sys.executable, 'orphan.py'])"

        @cron.hook("start")
        def start():
            subprocess.run([sys.executable, "-c", subprocess_of_a_subprocess])
            while not os.path.exists("locked"):
                time.sleep(0.05)
            cron.schedule("job")

        cron.hook("job", timeout=0.1)(lambda: time.sleep(600))
    """
    write_app(source, grace=0.5, heartbeat=0.2)
    cron.schedule("start")
    assert command("work").wait(90) == 4
    assert [run.status for run in cron.runs("job")] == ["timed_out"]
    with FileLock(tmp_path / "orphan.lock", timeout=20):
        pass


def test_text_reaches_a_job_and_a_pipe_unchanged(cron, write_app, command):
    write_app('cron.hook("счёт")(lambda *words: print(*words))')
    assert command("event", "schedule", "счёт", "now", "--0=日本", "--1=%PATH%", "--key", "*.py").wait(60) == 0
    tick = command("tick", "-v")
    assert tick.wait(60) == 0
    assert tick.stdout_text() == "日本 %PATH%\n"
    assert "счёт" in tick.stderr_text()
    assert cron.runs(key="*.py")


def test_serve_runs_hooks_and_shows_the_dashboard(cron, write_app, command, press_ctrl_c):
    write_app('cron.hook("счёт")(lambda: None)')
    cron.schedule("счёт")
    token = "t" * 40
    server = command("serve", "--port", "0", env={"HOOKCRON_TOKEN": token})
    address = wait_until(lambda: re.search(r"serving on (\S+)\n", server.output()), 60, server.output)[1]

    def ask(path, method="GET"):
        with urlopen(Request(address + path, method=method, headers={"Authorization": f"Bearer {token}"})) as answer:
            return answer.read().decode()

    assert json.loads(ask("/tick?wait=1", "POST"))["succeeded"] == 1
    assert "счёт" in ask("/runs")
    press_ctrl_c(server)
    assert server.wait(60) == 0


def test_a_new_django_project_runs_its_hooks(spawn, tmp_path):
    assert spawn([sys.executable, "-m", "django", "startproject", "shop", "."]).wait(60) == 0
    with (tmp_path / "shop/settings.py").open("a") as settings:
        settings.write("INSTALLED_APPS += ['scheduler.integrations.django', 'shop']\n")
    (tmp_path / "shop/hooks.py").write_text(
        "from scheduler.integrations.django import cron\ncron.hook('job', every='hourly')(lambda: print('ran'))"
    )
    tick = spawn([sys.executable, "manage.py", "hookcron", "tick"])
    assert (tick.wait(90), tick.stdout_text()) == (0, "ran\n")
