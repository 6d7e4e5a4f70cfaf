"""examples/wordpress_site on Debian's WordPress, against plain `php wp-cron.php` from the same triggers."""

import shutil
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import make_url

from tests.support.processes import ROOT
from tests.support.servers.base import find_program
from tests.support.waiting import wait_until

WORDPRESS = Path("/usr/share/wordpress")
FILES = Path(__file__).with_name("wordpress")
EVENTS = 8
TRIGGERS = 4  # Two on each of two hosts.
JOB = "site_i18n_resync_batch"


class Site:
    def __init__(self, folder, url, spawn):
        self.folder, self.url, self._spawn = folder, url, spawn
        parts = make_url(url)
        self.env = {
            "DB_NAME": parts.database,
            "DB_USER": parts.username,
            "DB_PASSWORD": parts.password,
            "DB_HOST": f"{parts.host}:{parts.port}",
            "HTTP_HOST": "localhost",
            "HOOKCRON_URL": url,
            "WP_ROOT": folder,
        }

    def php(self, *args, **options):
        return self._spawn(["php", *args], env=self.env, cwd=self.folder, **options)

    def code(self, source):
        return ["-r", f"require '{self.folder}/wp-load.php'; {source}"]

    def hookcron(self, *args):
        return self._spawn(["python", "-m", "scheduler", *args], env=self.env, cwd=ROOT / "examples/wordpress_site")

    def journal(self):
        path = self.folder / "journal.txt"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def is_done(self):
        return {int(number) for step, number in self.journal() if step == "end"} == set(range(EVENTS))

    def count(self):
        """How many starts repeated an event, and how many came while another was running."""
        started, running, overlaps = [], 0, 0
        for step, number in self.journal():
            if step == "start":
                started.append(number)
                overlaps += running > 0
            running += 1 if step == "start" else -1
        return len(started) - len(set(started)), overlaps


def finish(process):
    assert process.wait(30) == 0, process.output()
    return process.stdout_text()


@pytest.fixture
def site(mariadb, make_database, spawn, tmp_path):
    find_program("php", "Debian's php-cli and php-mysql")
    if not WORDPRESS.exists():
        pytest.skip("WordPress is missing: install Debian's wordpress")
    folder = tmp_path / "site"
    (folder / "wp-content/mu-plugins").mkdir(parents=True)
    for name in ("wp-cron.php", "wp-load.php", "wp-settings.php"):
        shutil.copy(WORDPRESS / name, folder)  # Not links: PHP would follow them to Debian's wp-config.php.
    for name in ("wp-admin", "wp-includes"):
        (folder / name).symlink_to(WORDPRESS / name)
    shutil.copy(FILES / "wp-config.php", folder)
    shutil.copy(FILES / "journal.php", folder / "wp-content/mu-plugins")
    site = Site(folder, make_database("mariadb"), spawn)
    install = f"""
        define('WP_INSTALLING', true);
        require 'wp-load.php';
        require 'wp-admin/includes/upgrade.php';
        wp_install('Test', 'admin', 'admin@example.org', false);
        for ($n = 0; $n < {EVENTS}; $n++) wp_schedule_single_event(time() - 100 + $n, 'journal', [$n]);
        echo wp_remote_get(home_url())->get_error_code();
    """
    assert finish(site.php("-r", install)).endswith("blocked")
    return site


def test_wordpress_alone_repeats_and_overlaps(site):
    def trigger():
        for process in [site.php("wp-cron.php") for _ in range(TRIGGERS)]:
            finish(process)
        return site.is_done()

    wait_until(trigger, 30)
    repeats, overlaps = site.count()
    print(f"without hookcron: {repeats} repeats and {overlaps} overlaps of {EVENTS} events")
    assert repeats > 0
    assert overlaps > 0


def test_under_hookcron_each_event_runs_once_and_alone(site, make_cron):
    cron = make_cron(site.url, lock_names="plain")
    cron.pause("wp-cron")
    for worker in [site.hookcron("work", "--interval", "0.2s") for _ in range(TRIGGERS)]:
        worker.wait_for_output("working on")
    for _ in range(TRIGGERS):  # As if each had asked for wp-cron.php at this moment.
        cron.schedule("wp-cron")
    cron.resume("wp-cron")
    wait_until(lambda: len(cron.runs("wp-cron", status="succeeded")) >= TRIGGERS, 30)
    assert site.is_done()
    assert site.count() == (0, 0)


def test_a_job_in_php_and_its_port_exclude_each_other(site):
    get_lock = f"""echo 'got ', $wpdb->get_var("SELECT GET_LOCK('{JOB}', 0)");"""
    holder = site.php(*site.code(f"{get_lock} fgets(STDIN);"), stdin=subprocess.PIPE)
    holder.wait_for_output("got 1")
    assert "resyncing" not in finish(site.hookcron("tick", "--hook", JOB))
    holder.stdin.close()
    finish(holder)
    assert "resyncing" in finish(site.hookcron("tick", "--hook", JOB))
    assert finish(site.hookcron("lock", JOB, "--", "php", *site.code(get_lock))).endswith("got 0")
