"""A run is all that it started."""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from scheduler import current_run
from tests.cli.commands import write_app
from tests.processes.families import alive, family
from tests.support.waiting import wait_until

# Each hook starts a process in its own way. That writes its pid to a file of the hook's name, and then sleeps.
WAYS = """
import asyncio, multiprocessing, os, pathlib, subprocess, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from os import system

def script(name):
    return f"trap '' TERM; echo $$ > {name}.new; mv {name}.new {name}.pid; exec sleep 100"

def sleep_as(name):
    pathlib.Path(f"{name}.new").write_text(str(os.getpid()))
    os.rename(f"{name}.new", f"{name}.pid")
    time.sleep(100)

def in_process(method):
    process = multiprocessing.get_context(method).Process(target=sleep_as, args=[method])
    process.start()
    process.join()

def wait_for_warden():
    from scheduler.execution.offspring import OWNER
    owner = OWNER.get()
    def wait():
        while not getattr(owner, "_told", None):
            time.sleep(0.01)
        pathlib.Path("noticed").touch()
    threading.Thread(target=wait).start()

def in_thread():
    thread = threading.Thread(target=subprocess.run, args=[script("thread")], kwargs={"shell": True})
    thread.start()
    thread.join()

def start_a_shared_pools_thread():
    shared.submit(int).result()
    pathlib.Path("shared").touch()
    time.sleep(100)

async def in_task():
    await (await asyncio.create_subprocess_shell(script("task"))).wait()

ways = {
    "run": lambda: subprocess.run(script("run"), shell=True),
    "no_env": lambda: subprocess.run(["env", "-i", "sh", "-c", script("no_env")]),
    "daemon": lambda: (subprocess.run(["setsid", "-f", "sh", "-c", script("daemon")]), time.sleep(100)),
    "system": lambda: os.system(script("system")),
    "imported": lambda: (wait_for_warden(), system(script("imported"))),
    "posix_spawn": lambda: os.waitpid(os.posix_spawnp("sh", ["sh", "-c", script("posix_spawn")], os.environ), 0),
    "spawnv": lambda: os.spawnve(os.P_WAIT, "/bin/sh", ["sh", "-c", script("spawnv")], {}),
    "spawn": lambda: in_process("spawn"),
    "forkserver": lambda: in_process("forkserver"),
    "thread_pool": lambda: ThreadPoolExecutor().submit(os.system, script("thread_pool")).result(),
    "old_pool": lambda: pool.submit(sleep_as, "old_pool").result(),
    "old_mp_pool": lambda: mp_pool.map(sleep_as, ["old_mp_pool"]),
    "thread": in_thread,
    "shared": start_a_shared_pools_thread,
    "task": in_task,
}
for name, way in ways.items():
    cron.hook(name)(way)
cron.hook("returns")(lambda: subprocess.Popen(script("returns"), shell=True))

def main():
    global pool, mp_pool, shared
    mp_pool, shared = multiprocessing.get_context("fork").Pool(1), ThreadPoolExecutor(1)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pool.submit(int).result()
    cron.schedule("returns")
    cron.run_due()
    for name in ways:
        cron.schedule(name)
    cron.start()
    while not (os.path.exists("task.pid") and os.path.exists("shared")):
        time.sleep(0.01)
    shared.submit(os.system, script("pooled_request"))
    subprocess.run(script("request"), shell=True)
"""


def wardens_of(pid):
    def is_warden(process):
        with suppress(psutil.Error):
            return f"warden.py {pid} " in " ".join(process.cmdline())

    return list(filter(is_warden, psutil.process_iter()))


def test_the_processes_of_runs_die_with_their_worker_and_no_others(sqlite_url, spawn, tmp_path):
    write_app(tmp_path, sqlite_url, WAYS, threads=16)
    worker = spawn("import jobs; jobs.main()")
    wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 17 and (tmp_path / "noticed").exists(), 60)
    pids = {path.stem: int(path.read_text()) for path in tmp_path.glob("*.pid")}
    (warden,) = wardens_of(worker.pid)
    worker.kill()
    wait_until(lambda: not alive([warden.pid]))
    assert {name for name, pid in pids.items() if alive([pid])} == {"request", "pooled_request", "returns"}


def test_the_hook_is_not_free_until_the_warden_has_killed_its_program(make_cron, sqlite_url, spawn, tmp_path):
    source = """
        import subprocess
        @cron.hook(retries=1, backoff=0)
        def job():
            subprocess.run("echo $$ > new; mv new pids; exec sleep 100", shell=True)
    """
    write_app(tmp_path, sqlite_url, source)
    successor, seen = make_cron(sqlite_url), []
    successor.schedule("job")
    worker, pids = spawn(["hookcron", "tick"]), family(tmp_path)
    successor.hook("job")(lambda: seen.append(alive(pids)))
    (warden,) = wardens_of(worker.pid)
    warden.suspend()
    try:
        worker.kill()
        worker.wait(30)
        assert successor.run_due().crashed == 0
    finally:
        warden.resume()
    wait_until(lambda: successor.run_due() and seen)
    assert seen == [[]]


@pytest.mark.posix
def test_a_runs_programs_work_as_usual(local):
    @local.hook(keep_result=True)
    def job():
        os.putenv("ONLY_PUT", "=1")
        printed = subprocess.check_output("echo $A", shell=True, env={"A": "é"}, text=True)
        inherited = subprocess.check_output("echo $ONLY_PUT", shell=True, text=True)
        os.unsetenv("ONLY_PUT")
        return [printed, inherited, os.system("exit '3'") >> 8, os.system("kill $$")]

    local.schedule(job)
    local.run_due()
    assert local.runs()[0].result == ["é\n", "=1\n", 3, 15]
    assert pickle.loads(pickle.dumps(os.system)) is os.system


def test_runs_that_start_processes_share_a_warden_that_is_no_child(sqlite_url, spawn, tmp_path):
    source = """
        import os, signal
        from tests.execution.test_offspring import alive, wait_until, wardens_of

        @cron.hook()
        def job(children):
            for _ in range(children):
                os.spawnlp(os.P_NOWAIT, "true", "true")
            while children:
                try:
                    os.wait()
                except ChildProcessError:
                    break

        def wardens_after(children):
            cron.schedule(job, [children])
            assert cron.run_due().succeeded == 1
            return wardens_of(os.getpid())

        def main():
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            assert wardens_after(0) == []
            (first,) = wardens_after(1)
            assert wardens_after(2) == [first]
            first.kill()
            wait_until(lambda: not alive([first.pid]))
            assert len(wardens_after(3)) == 1
    """
    write_app(tmp_path, sqlite_url, source)
    assert spawn("import jobs; jobs.main()").wait(60) == 0


def test_mocks_see_a_runs_calls_as_they_were_made(sqlite_url, spawn, tmp_path):
    source = """
        import os, subprocess
        from unittest import mock

        @mock.patch("os.system")
        @mock.patch("subprocess.Popen")
        def main(popen, system):
            cron.hook("job")(lambda: (os.system("backup"), os.spawnlp(os.P_WAIT, "true", "true")))
            cron.schedule("job")
            assert cron.run_due().succeeded == 1
            os.system.assert_called_once_with("backup")
            popen.assert_not_called()
    """
    write_app(tmp_path, sqlite_url, source)
    assert spawn("import jobs; jobs.main()").wait(60) == 0


def test_what_a_run_left_behind_is_not_taken_for_the_next_runs(sqlite_url, spawn, tmp_path):
    source = """
        import pathlib, subprocess, time
        from scheduler.execution.offspring import OWNER

        @cron.hook()
        def job(number):
            if number == 0:
                pathlib.Path("left").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
            else:
                OWNER.get()._began -= 1  # As if it had begun in the clock tick in which that program did.
                OWNER.get().look()
                subprocess.run("echo $$ > new; mv new pids; exec sleep 100", shell=True)
    """
    write_app(tmp_path, sqlite_url, source, threads=1)
    worker = spawn("import jobs; jobs.cron.schedule('job', [0]); jobs.cron.schedule('job', [1]); jobs.cron.run_due()")
    pids, (warden,) = family(tmp_path), wardens_of(worker.pid)
    worker.kill()
    wait_until(lambda: not alive([warden.pid]))
    assert alive([left := int((tmp_path / "left").read_text()), *pids]) == [left]


def work(folder):
    wait_until((folder / "go").exists)


async def with_to_thread(folder):
    await asyncio.to_thread(work, folder)


async def with_sync_to_async(folder):
    from asgiref.sync import sync_to_async

    await sync_to_async(work, thread_sensitive=False)(folder)


async def with_anyio(folder):
    from starlette.concurrency import run_in_threadpool

    await run_in_threadpool(work, folder)


async def with_a_thread_pool(folder):
    await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), work, folder)


async def with_a_process_pool(folder):
    pool = ProcessPoolExecutor(1)
    try:
        await asyncio.get_running_loop().run_in_executor(pool, work, folder)
    finally:
        threading.Thread(target=pool.shutdown).start()


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [with_to_thread, with_sync_to_async, with_anyio, with_a_thread_pool, with_a_process_pool]
)
def test_a_timeout_frees_the_hook_only_once_the_awaited_work_has_ended(make_cron, sqlite_url, tmp_path, way):
    cron = make_cron(sqlite_url, heartbeat=0.1, grace=0.3)
    (tmp_path / "go").touch()
    asyncio.run(way(tmp_path))  # Its imports could use up the timeout before the work has begun.
    (tmp_path / "go").unlink()

    @cron.hook(timeout=1, retries=1, backoff="1h")
    async def job():
        await way(tmp_path)

    cron.schedule(job)
    try:
        assert cron.run_due().stuck == ("job",)
        assert (cron.runs()[0].finished_at, cron.events()) == (None, [])
    finally:
        (tmp_path / "go").touch()
    wait_until(cron.events)
    assert cron.runs()[0].status == "timed_out"


@pytest.mark.posix
def test_a_cancelled_await_ends_its_program(make_cron, sqlite_url, tmp_path):
    cron, pid = make_cron(sqlite_url, heartbeat=0.1, grace=0.3), tmp_path / "pid"

    @cron.hook()
    async def job():
        script = "trap '' TERM; sleep 100 & echo $$ $! > new; mv new pid; wait"
        program = await asyncio.create_subprocess_exec("env", "-i", "sh", "-c", script, cwd=tmp_path)
        await asyncio.to_thread(wait_until, pid.exists)
        cron.cancel_run(current_run().id)
        await program.wait()

    cron.schedule(job)
    assert (cron.run_due().cancelled, alive(map(int, pid.read_text().split()))) == (1, [])


@pytest.mark.posix
def test_a_cancelled_await_leaves_the_program_of_a_thread_that_goes_on(make_cron, sqlite_url, tmp_path):
    cron, statuses = make_cron(sqlite_url, heartbeat=0.1, grace=0.3), []
    script = "touch begun; until [ -e go ]; do sleep 0.02; done"
    thread = threading.Thread(target=lambda: statuses.append(subprocess.call(["sh", "-c", script], cwd=tmp_path)))

    @cron.hook()
    async def job():
        thread.start()
        await asyncio.to_thread(wait_until, (tmp_path / "begun").exists)
        cron.cancel_run(current_run().id)
        await asyncio.Event().wait()

    cron.schedule(job)
    try:
        assert cron.run_due().cancelled == 1
    finally:
        (tmp_path / "go").touch()
    thread.join(30)
    assert statuses == [0]


# For a host that allows no namespace: a process that adopts orphans, and takes itself for process 1.
LIKE_PROCESS_1 = """
import os, runpy
from scheduler.execution.process.supervisor import adopt_orphans
adopt_orphans()
os.getpid = lambda real=os.getpid, first=os.getpid(): 1 if real() == first else real()
runpy.run_module("scheduler", run_name="__main__")
"""


def test_as_process_1_work_reaps_orphans_and_takes_no_exit_status(local, sqlite_url, spawn, tmp_path):
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    real = shutil.which("unshare") and not subprocess.run([*unshare, "true"], check=False).returncode
    source = """
        import subprocess, time, psutil
        @cron.hook(keep_result=True)
        def job():
            program = subprocess.Popen("sleep 0.05 & echo $!; exit 3", shell=True, stdout=subprocess.PIPE)
            orphan = int(program.stdout.read())
            while psutil.pid_exists(orphan):
                time.sleep(0.01)
            return program.wait()
    """
    write_app(tmp_path, sqlite_url, source)
    event = local.schedule("job")
    container = spawn(
        [*unshare, sys.executable, "-m", "scheduler", "work"] if real else ["python", "-c", LIKE_PROCESS_1, "work"]
    )
    assert local.outcome(event, wait=30).result == 3
    (psutil.Process(container.pid).children()[0] if real else container).terminate()
    assert container.wait(30) == 0
