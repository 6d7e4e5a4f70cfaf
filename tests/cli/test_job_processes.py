"""What the process that runs a job gives it: children, output and descriptors."""

import pytest

from tests.cli.commands import write_app
from tests.processes.families import alive, family
from tests.support.waiting import wait_until


@pytest.fixture
def cron(make_cron, sqlite_url):
    return make_cron(sqlite_url)


@pytest.mark.parametrize("command", ["tick", "work"])
def test_a_stuck_runs_processes_end_with_it_and_it_is_retried(cron, sqlite_url, spawn, tmp_path, command):
    source = """
        import subprocess
        @cron.hook(timeout=2, retries=1)
        def job():
            subprocess.run("(sleep 60 & echo $! > daemon); setsid sleep 60 & echo $$ $! > pids; wait", shell=True)
            open("went on", "w").close()
    """
    write_app(tmp_path, sqlite_url, source)
    cron.schedule("job")
    assert spawn(["hookcron", command]).wait(60) == 4
    assert (len(pids := family(tmp_path)), alive(pids)) == (2, [])
    assert not (tmp_path / "went on").exists()
    assert wait_until(lambda: cron.run_due() and cron.events("job"))[0].attempt == 2
    assert not alive([int((tmp_path / "daemon").read_text())])


def test_a_stuck_run_is_not_taken_over_until_its_processes_are_gone(cron, sqlite_url, spawn, tmp_path):
    """The program that replaces the worker and kills them is held up as it starts."""
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text(
        "import os, time\nopen('ending', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    source = """
        import os, subprocess
        os.environ["PYTHONPATH"] = os.path.abspath("slow")
        @cron.hook(timeout=0.2)
        def job():
            subprocess.run(["sleep", "60"])
    """
    write_app(tmp_path, sqlite_url, source, lease=60)
    cron.schedule("job")
    worker = spawn(["hookcron", "tick"])
    try:
        wait_until((tmp_path / "ending").exists)
        cron.run_due()
        assert cron.runs("job")[0].finished_at is None
    finally:
        (tmp_path / "go").touch()
        assert worker.wait(60) == 4
    wait_until(lambda: cron.run_due() and cron.runs("job")[0].finished_at, 20)  # Long before the lease is over.


def test_a_jobs_children_have_the_signal_handlers_of_plain_python(cron, sqlite_url, spawn, tmp_path):
    source = """
        import multiprocessing, signal, time
        fork = multiprocessing.get_context("fork")

        def signals():
            handlers = [repr(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGINT)]
            return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, [])

        plain = signals()

        @cron.hook()
        def job():
            with fork.Pool(2) as pool:
                assert pool.apply(signals) == plain
                pool.apply_async(time.sleep, [600])
            for _ in range(20):  # Signalled before it has run a line.
                child = fork.Process(target=time.sleep, args=[600])
                child.start()
                child.terminate()
                child.join()
            assert signals()[1] == plain[1]
    """
    write_app(tmp_path, sqlite_url, source)
    cron.schedule("job")
    process = spawn(["hookcron", "tick"])
    assert (process.wait(30), process.output(), cron.runs()[0].status) == (0, "", "succeeded")


def test_what_a_job_prints_reaches_the_log_line_by_line(cron, sqlite_url, spawn, tmp_path):
    write_app(tmp_path, sqlite_url, "cron.hook('job')(lambda: print('halfway'))")
    cron.schedule("job")
    process = spawn(["hookcron", "work"], env={"PYTHONUNBUFFERED": None})
    process.wait_for_output("halfway")
    assert process.poll() is None


def test_a_job_that_leaks_descriptors_is_named_as_the_cause(make_cron, store_url, spawn, tmp_path):
    source = """
        import contextlib, os, resource
        @cron.hook()
        def leak(url):
            other = Scheduler(url)  # It has no connection yet.
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            with contextlib.suppress(OSError):
                while True:
                    os.open(os.devnull, os.O_RDONLY)
            other.events()
    """
    write_app(tmp_path, store_url, source)
    make_cron(store_url).schedule("leak", [str(store_url)])
    spawn(["hookcron", "tick"]).wait_for_output("run out of file descriptors")


@pytest.mark.parametrize("name", ["", "'sync'"])
def test_a_module_imported_under_two_names_runs_its_functions_once(sqlite_url, spawn, tmp_path, name):
    write_app(tmp_path, sqlite_url)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/tasks.py").write_text(
        f"from jobs import cron\n@cron.hook({name})\ndef sync(): print('ran')\n"
        "@cron.on('succeeded')\ndef hear(run): print('heard')\n"
    )
    process = spawn("""
        import sys
        sys.path.append("shop")
        import shop.tasks, tasks
        from jobs import cron
        assert cron.schedule(tasks.sync, key="k") == cron.schedule(shop.tasks.sync, key="k")
        cron.run_due()
    """)
    assert (process.wait(60), process.stdout_text()) == (0, "ran\nheard\n")
    assert "both shop.tasks and tasks" in process.stderr_text()
