"""The deployment files: checked by the tools that read them, and their commands run."""

import configparser
import shlex
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from tests.support.processes import ROOT

DEPLOY = ROOT / "examples/deploy"
JOBS = """
from scheduler import Scheduler

cron = Scheduler()

@cron.hook(every="hourly")
def greet():
    print("greetings")
"""


@pytest.fixture
def installed(tmp_path):
    """Copies a file into a site that stands in for /srv/site."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "jobs.py").write_text(JOBS)

    def install(name):
        (tmp_path / name).write_text((DEPLOY / name).read_text().replace("/srv/site", str(tmp_path)))
        return tmp_path / name

    return install


def check(program, package, *arguments):
    if not shutil.which(program):
        pytest.skip(f"install Debian's {package}")
    return subprocess.run([program, *arguments], capture_output=True, text=True)


def test_systemd_accepts_the_units_without_a_warning(installed):
    units = [installed(path.name) for path in sorted(DEPLOY.glob("hookcron-*"))]
    assert len(units) == 3
    result = check("systemd-analyze", "systemd", "verify", *units)
    assert result.returncode == 0, result.stderr
    assert "hookcron" not in result.stdout + result.stderr


@pytest.mark.parametrize("name", ["hookcron-tick.service", "hookcron-work.service"])
def test_a_services_command_runs_the_hooks(installed, spawn, name):
    unit = configparser.ConfigParser()
    unit.read(installed(name))
    service = unit["Service"]
    assert service["OOMPolicy"] == "continue"  # Or an isolated run that is killed for memory takes the service along.
    variables = dict([service["Environment"].split("=")])
    process = spawn(shlex.split(service["ExecStart"]), env=variables, cwd=service["WorkingDirectory"])
    process.wait_for_output("greetings", 60)
    if service["Type"] != "oneshot":
        process.terminate()
    assert process.wait(60) == 0


def test_cron_accepts_the_crontab_and_its_line_runs_the_hooks(installed, spawn):
    crontab = installed("crontab")
    result = check("crontab", "cron", "-n", crontab)  # A dry run, which installs nothing.
    assert result.returncode == 0, result.stderr
    command = crontab.read_text().splitlines()[-1].split(maxsplit=5)[5]
    process = spawn(["env", "-i", "PATH=/usr/bin:/bin", "sh", "-c", command], cwd="/")
    assert process.wait(60) == 0
    assert process.output() == "greetings\n"


def test_the_cronjob_fits_the_kubernetes_schema_and_its_command_runs_the_hooks(installed, spawn):
    cronjob = yaml.safe_load(installed("cronjob.yaml").read_text())
    kubernetes_validate.validate(cronjob, kubernetes_validate.latest_version(), strict=True)
    [container] = cronjob["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    process = spawn(container["command"], env=variables, cwd=container["workingDir"])
    assert process.wait(60) == 0
    assert process.output() == "greetings\n"


def test_the_cronjobs_deadline_lets_a_running_job_finish(installed, spawn, tmp_path, make_cron, sqlite_url):
    job = yaml.safe_load(installed("cronjob.yaml").read_text())["spec"]["jobTemplate"]["spec"]
    pod = job["template"]["spec"]
    assert 0 < job["activeDeadlineSeconds"] <= pod["terminationGracePeriodSeconds"]
    (tmp_path / "jobs.py").write_text(JOBS + "    input()\n")
    process = spawn(pod["containers"][0]["command"], env={"HOOKCRON_URL": sqlite_url}, stdin=subprocess.PIPE)
    process.wait_for_output("greetings", 60)

    process.terminate()  # What Kubernetes does at the deadline.
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.communicate(b"\n", timeout=60)

    assert [run.status for run in make_cron(sqlite_url).runs()] == ["succeeded"]
