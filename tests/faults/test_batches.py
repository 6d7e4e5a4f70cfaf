"""The faults that come of sharing one connection, and one commit, among a process's runs."""

import time

from tests.faults import scenes
from tests.faults.matrix import SERVERS, cases
from tests.faults.stage import LONG_LEASE
from tests.support.proxy import Proxy

START = b"INSERT INTO hookcron_runs"


def _schedule(stage, count, act="nothing", *, named=False):
    """With `named`, every such call makes one event for each of the same lock names."""
    names = [{"lock_name": f"customer:{number}"} if named else {} for number in range(count)]
    return stage.schedule_many([{"act": act, **name} for name in names])


def _wait_until_holding(stage, numbers):
    for number in numbers:
        stage.wait_for("holding", number=number)
    return [stage.wait_for("start", number=number) for number in numbers]


def _hold_sixteen(stage, **options):
    stage.hooks["job"] = {"concurrency": 16}
    numbers = _schedule(stage, 16, "hold_then_write", named=True)
    pid = stage.worker("tick", settings={"threads": 16}, **options)
    return pid, _wait_until_holding(stage, numbers)


def _end_together(stage, numbers):
    """For a worker that pauses before its first finish: all but the first of these runs share the next commit."""
    stage.open_gate(numbers[0])
    stage.wait_for("paused")
    for number in numbers[1:]:
        stage.open_gate(number)
    stage.wait(lambda: len(stage.journal.find("end")) >= len(numbers), "they did not end")
    stage.open_gate("step")


def _statuses(stage):
    return {run.args[0]: run.status for run in stage.cron.runs(limit=None)}


@cases(
    ["postgresql-default"],
    locks=["default", "database"],
    where=lambda store, lock: (store, lock) != ("sqlite", "default"),
)
def test_sixteen_runs_whose_one_connection_is_killed_each_get_their_lock_back(make_stage, store, lock):
    stage = make_stage(store, lock, grace=2)
    pid, holders = _hold_sixteen(stage)
    server, url = (stage.service, stage.lock) if stage.service else (stage.server, stage.url)
    assert server.disconnect(url) > 0
    killed = time.monotonic()
    stage.wait(lambda: sum(beat.at > killed for beat in stage.journal.find("beat")) > 4 * 16, "the heartbeat stopped")

    # The checker has not been told of the fault: from here on, only the locks can keep the rival out.
    _schedule(stage, 16)
    with scenes.frozen(stage, pid):
        stage.let_try(stage.rival(), "challenge", times=2 * 16, ripe=True)
    for holder in holders:
        stage.release(holder)
    stage.verify()
    assert list(_statuses(stage).values()) == ["succeeded"] * 32


@cases(["mariadb-default"], stores=SERVERS)
def test_sixteen_runs_that_are_cut_off_are_all_told_displaced_and_fenced_out(stage):
    pid, holders = _hold_sixteen(stage, remote=True)
    successors = _schedule(stage, 16, named=True)
    with stage.partition("cut", pid):
        for holder in holders:
            stage.wait_for("told", run=holder.run)
        stage.rival()
        for number in successors:
            stage.wait_for("start", number=number)
    for holder in holders:
        stage.release(holder)

    stage.verify()
    assert [stage.status_of(holder) for holder in holders] == ["crashed"] * 16
    assert len(stage.journal.find("refused")) == 16


class _BatchProxy(Proxy):
    """Ends the connection at `pattern`, in the nth batch that claims."""

    def __init__(self, target, nth, pattern, deliver):
        self.dropped = None
        self._left, self._pattern, self._deliver = nth, pattern, deliver
        super().__init__(target)

    def _take_drop(self, link, packet):
        if START in packet:
            self._left -= 1
            if self._left == 0:
                self.dropped = self.drop_on(self._pattern, deliver=self._deliver)
        return super()._take_drop(link, packet)


@cases(
    [
        "mariadb-default-both-plain-True",
        "mysql-default-both-named-False",
        "mysql-lease-claims-named-True",
        "postgresql-default-both-named-True",
        "postgresql-default-both-plain-False",
        "postgresql-default-claims-plain-True",
    ],
    stores=SERVERS,
    batch=["claims", "both"],
    events=["plain", "named"],
    lands=[True, False],
)
def test_a_batch_whose_commit_gets_no_answer_costs_no_run_and_adds_none(stage, store, batch, events, lands):
    stage.hooks["job"] = {"concurrency": 8, "retries": 1}
    first = _schedule(stage, 8, "hold", named=events == "named")
    second = _schedule(stage, 8, named=events == "named")
    # On PostgreSQL a batch without names is one statement, which commits itself.
    commit = b"\x03COMMIT" if store != "postgresql" else START if events == "plain" else b"COMMIT\0"
    proxy = stage.enter_context(_BatchProxy(stage.server.port, 1 if batch == "claims" else 3, commit, lands))
    settings = {"threads": 8, "lease": LONG_LEASE}
    stage.worker("tick", url=proxy.url_for(stage.url), pause_at="before the finish", settings=settings)
    _wait_until_holding(stage, first)
    _end_together(stage, first)

    stage.verify()
    assert proxy.dropped.is_set()
    assert sorted((run.args[0], run.status) for run in stage.cron.runs()) == [(n, "succeeded") for n in first + second]


def _refuse(stage, status):
    """The store refuses to give this status to a run whose key is "bad". Returns the statement that ends that."""
    if stage.server:
        check = f"CHECK (event_key <> 'bad' OR status <> '{status}')"
        stage.sql(f"ALTER TABLE hookcron_runs ADD CONSTRAINT picky {check}")
        return "ALTER TABLE hookcron_runs DROP CONSTRAINT picky"
    stage.sql(
        f"CREATE TRIGGER picky BEFORE {'INSERT' if status == 'running' else 'UPDATE'} ON hookcron_runs "
        f"WHEN NEW.event_key = 'bad' AND NEW.status = '{status}' BEGIN SELECT RAISE(ABORT, 'picky'); END"
    )
    return "DROP TRIGGER picky"


def _around_a_bad_one(stage, act):
    stage.hooks["job"] = {"concurrency": 8}
    numbers = stage.schedule_many([*[{"act": act}] * 4, {"act": act, "key": "bad"}, *[{"act": act}] * 3])
    return numbers, numbers[4]


@cases(["sqlite-default", "mysql-default", "postgresql-default"], locks=["default", "lease"])
def test_a_claim_that_the_store_refuses_stays_due_and_the_rest_of_its_batch_runs(stage):
    numbers, bad = _around_a_bad_one(stage, "nothing")
    relent = _refuse(stage, "running")
    ticked = stage.wait_for("ticked", pid=stage.worker("one tick", settings={"threads": 8, "lease": LONG_LEASE}))

    assert _statuses(stage) == {number: "succeeded" for number in numbers if number != bad}
    assert [event.args for event in stage.cron.events()] == [[bad]]
    assert "picky" in str(ticked.errors)
    stage.sql(relent)
    stage.rival()
    stage.verify()
    assert _statuses(stage)[bad] == "succeeded"


@cases(["sqlite-default", "mariadb-default", "postgresql-default"], locks=["default", "lease"])
def test_a_finish_that_the_store_refuses_counts_as_a_crash_and_the_rest_of_its_batch_stands(stage):
    numbers, bad = _around_a_bad_one(stage, "hold")
    numbers += _schedule(stage, 8)
    _refuse(stage, "succeeded")
    stage.worker("tick", pause_at="before the finish", settings={"threads": 8, "lease": LONG_LEASE})
    _wait_until_holding(stage, numbers[:8])
    _end_together(stage, numbers[:8])

    # The checker knows of no reason for that crash.
    ((promise, detail),) = stage.violations()
    assert promise == "recovers"
    assert "key='bad'" in detail
    assert _statuses(stage) == {number: "crashed" if number == bad else "succeeded" for number in numbers}


@cases(
    ["mysql-default-hold_inside_fence", *(f"{store}-default-leave_fence_open" for store in SERVERS)],
    stores=SERVERS,
    locks=["default", "lease"],
    act=["hold_inside_fence", "leave_fence_open"],
)
def test_a_fenced_transaction_that_stays_open_holds_up_neither_other_runs_nor_the_heartbeat(stage, act):
    stage.hooks["job"] = {"concurrency": 4}
    number = stage.schedule(act, lock_name="fenced")
    next_in_line = stage.schedule(lock_name="fenced")
    stage.worker("start", settings={"lease": LONG_LEASE})
    (fenced,) = _wait_until_holding(stage, [number])
    others, since = _schedule(stage, 40), time.monotonic()

    def beats():
        return sum(beat.at > since for beat in stage.journal.find("beat", token=fenced.token))

    stage.wait(lambda: list(_statuses(stage).values()).count("succeeded") == len(others), "the others are held up")
    stage.wait(lambda: beats() > 2, "the heartbeat is held up")
    assert stage.status_of(fenced) == "running"
    assert not stage.journal.find("start", number=next_in_line)
    stage.release(fenced)
    stage.verify()
    assert list(_statuses(stage).values()) == ["succeeded"] * 42
