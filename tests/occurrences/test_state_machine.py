"""Random lives of events, on a real store, held against the model at every step."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from scheduler import GiveUp, InvalidInput, Snooze, current_run
from tests.cli.commands import listed
from tests.occurrences import site
from tests.occurrences.model import Group, Key
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

LONG = os.environ.get("HOOKCRON_TEST_FAULTS") == "full"

KEYS = st.sampled_from("aaaab")
SECONDS = st.sampled_from([60, 30, 100, 170, 10])
EVERY = st.sampled_from([60, 60, 100, None])
RARELY = st.sampled_from([False, False, True])
SAVE = st.tuples(st.just("schedule"), KEYS, EVERY, st.sampled_from([None, None, 0, 40]), RARELY)
RETRY = st.tuples(st.just("retry"), st.sampled_from([None, None, 0, 1, 2]), RARELY)
OTHER = st.one_of(
    st.tuples(st.just("cancel"), KEYS), st.tuples(st.just("pause"), KEYS, RARELY), st.tuples(st.just("wait"), SECONDS)
)
ACTIONS = st.sampled_from([SAVE, RETRY, OTHER]).flatmap(lambda kind: kind)
ENDINGS = st.sampled_from(["fail", "snooze", "give up", "fail", "snooze", "succeed"])
# What a callback does: whether it checkpoints, what others do meanwhile, how it ends, and for how long it snoozes.
SCRIPTS = st.tuples(
    st.booleans(), RARELY.flatmap(lambda acts: ACTIONS if acts else st.none()), ENDINGS, st.sampled_from([170, 250, 30])
)


class World:
    """What the examples share. Each has keys of its own, and leaves nothing pending."""

    def __init__(self, url, clock, victims):
        self.url, self.clock, self.victims = url, clock, victims
        self.numbers, self.machine = itertools.count(1), None
        self.cron = site.make_site(url, clock, lambda *args: self.machine.callback())

    def crash(self, checkpoint):
        print(
            json.dumps({"url": self.url, "now": self.clock(), "checkpoint": checkpoint}),
            file=self.victims.stdin,
            flush=True,
        )
        return json.loads(self.victims.stdout.readline().strip() or "null")


class Life(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        self.world, self.cron, self.clock, world.machine = world, world.cron, world.clock, self
        self.keys, self.scripts, self.problems = {}, [], []
        self.last_listed = {}
        self.last_id = max((run.id for run in self.cron.runs(limit=1)), default=0)
        self.finished, self.dead, self.groups = [], None, []

    @initialize(hook=st.sampled_from(["merges", *site.POLICIES]), every=EVERY)
    def begin(self, hook, every):
        self.hook, self.prefix = hook, f"{next(self.world.numbers)}:"
        self.keys = {self.prefix + name: Key(self.clock, **site.POLICIES[hook]) for name in "ab"}
        self.schedule("a", every, None, False)

    def schedule(self, name, every, delay, keep):
        self.wait(1)  # No two occurrences of an event have the same time.
        key, args = self.prefix + name, [next(self.world.numbers)]
        if_exists = "keep" if keep else "replace"
        event = self.cron.schedule(self.hook, args, key=key, every=every, delay=delay, if_exists=if_exists)
        self.keys[key].schedule(event.id, args, every, delay, not keep)

    @precondition(lambda self: any(key.can_join_a_group() for key in self.keys.values()))
    @precondition(lambda self: len(self.groups) < 2)
    @rule(delay=st.sampled_from([0, 40]), keep=st.booleans())
    def fan_out(self, delay, keep):
        keys = {name: key for name, key in self.keys.items() if key.can_join_a_group()}
        args = [next(self.world.numbers)]
        members = [{"args": args, "key": name, "delay": delay} for name in keys]
        self.cron.schedule_many(self.hook, members, if_exists="keep" if keep else "replace", then="summary")
        for name, key in keys.items():
            key.schedule(self.cron.events(self.hook, key=name)[0].id, args, None, delay, not keep)
        self.groups.append(Group([key.open()[0] for key in keys.values()]))

    def read_groups(self):
        """A group's counts are final once it has ended, so this must come before each retry by hand."""
        if any(group.counts is None for group in self.groups):
            newest = ("groups", "list", "--limit", len(self.groups))
            unfinished = listed(self.cron, *newest, "--field=id")
            for group, row in zip(self.groups, reversed(listed(self.cron, *newest, "--all")), strict=True):
                if row["id"] not in unfinished and group.counts is None:
                    assert group.is_over()
                    group.counts = group.count()
                assert row.items() >= (group.counts or group.count()).items()
        assert len(self.cron.events("summary")) == sum(group.counts is not None for group in self.groups)

    def cancel(self, name):
        self.cron.cancel(self.hook, key=self.prefix + name)
        self.keys[self.prefix + name].cancel()

    def retry(self, age, restart):
        """A recent run or, with no `age`, the last that was given up."""
        if self.finished:
            self.read_groups()
            given_up = [(run_id, key) for run_id, key in self.finished if run_id in key.alerts]
            run_id, key = (
                given_up[-1] if given_up and age is None else self.finished[-1 - (age or 0) % len(self.finished)]
            )
            if key.retry(run_id, restart):
                self.cron.retry(run_id, restart=restart)
            else:
                with pytest.raises(InvalidInput):
                    self.cron.retry(run_id, restart=restart)

    def wait(self, seconds):
        self.clock.advance(seconds)

    def act(self, action):
        getattr(self, action[0])(*action[1:])

    def pause(self, name, paused):
        (self.cron.pause if paused else self.cron.resume)(self.hook, key=self.prefix + name)
        self.keys[self.prefix + name].paused = paused

    @rule(seconds=SECONDS, actions=st.lists(ACTIONS, max_size=2), scripts=st.lists(SCRIPTS, min_size=1, max_size=3))
    def work(self, seconds, actions, scripts):
        """Passes, until one finds nothing to do. Once the scripts are used up, callbacks succeed."""
        self.wait(seconds)
        for action in actions:
            self.act(action)
            self.pending_rows_stay_bounded()
        self.scripts = list(scripts)

        def is_idle():
            summary = self.cron.run_due()
            assert (summary.errors, self.problems) == ((), [])
            self.read_history()
            return not (summary.ran or summary.expired or summary.crashed or summary.busy or self.dead)

        wait_until(is_idle, interval=0.002)
        assert [start for key in self.keys.values() for start, *_ in key.startable()] == []
        self.read_groups()
        assert all(group.counts for group in self.groups if group.is_over())

    @precondition(lambda self: not self.dead)
    @rule(seconds=SECONDS, checkpoint=RARELY)
    def crash(self, seconds, checkpoint):
        """Until the next pass finds that out, the run is in progress for all that anybody knows."""
        self.wait(seconds)
        if any(key.startable() for key in self.keys.values()) and (started := self.world.crash(checkpoint)):
            self.dead = started[0], self.start(*started)
            if checkpoint:
                self.dead[1].running.checkpoint = started[0]
        self.read_history()

    def callback(self):
        run = current_run()
        checkpoint, action, ending, snooze = self.scripts.pop(0) if self.scripts else (False, None, "succeed", 0)
        try:
            key = self.start(run.id, run.last_checkpoint)
            assert run.scheduled_for.timestamp() == key.running.time
            if checkpoint:
                run.checkpoint(run.id)
                key.running.checkpoint = run.id
            if action and not self.dead:  # Or the action would race with the takeover.
                self.act(action)
            self.finish(run.id, key, ending, self.clock(), snooze)
        except Exception as problem:
            self.problems.append(problem)
            return
        if ending != "succeed":
            raise {"fail": OSError(), "give up": GiveUp("no use"), "snooze": Snooze(snooze)}[ending]

    def start(self, run_id, checkpoint):
        self.read_history(before=run_id)
        run, self.last_id = self.cron.get_run(run_id), run_id
        self.keys[run.key].start(run_id, site.start_of(run, checkpoint))
        return self.keys[run.key]

    def finish(self, run_id, key, *ending):
        key.finish(*ending)
        self.finished.append((run_id, key))

    def read_history(self, before=None):
        """Tells the model of what no callback sees: a takeover, and runs that expired."""
        if self.dead and (run := self.cron.get_run(self.dead[0])).finished_at:
            self.finish(*self.dead, "fail", run.finished_at.timestamp())
            self.dead = None
        if before != self.last_id + 1:
            for run in reversed(self.cron.runs(self.hook, limit=50)):
                if self.last_id < run.id and (before is None or run.id < before):
                    self.last_id = run.id
                    self.keys[run.key].start(run.id, site.start_of(run, None))
                    self.finished.append((run.id, self.keys[run.key]))

    @invariant()
    def pending_rows_stay_bounded(self):
        for name, key in self.keys.items():
            rows = self.cron.events(self.hook, key=name)
            assert bool(rows) == bool(key.open() or key.is_pending())
            assert len(rows) <= key.most_rows()
            assert all(row.paused == key.paused for row in rows)

    @invariant()
    def each_give_up_alerts_once(self):
        expected = [run_id for key in self.keys.values() for run_id in key.alerts]
        assert sorted(event.args[0] for event in self.cron.events("alert")) == sorted(expected)

    @invariant()
    def each_occurrence_ends_in_one_way(self):
        for name, key in self.keys.items():
            runs, expected = self.cron.runs(self.hook, key=name, limit=None), key.verdicts()
            assert {run.id: run.verdict for run in runs if run.id in expected} == expected
            occurrences = {run_id: each.runs[0] for each in key.occurrences for run_id in each.runs}
            assert {run.id: run.occurrence_id for run in runs} == occurrences

    @invariant()
    def what_is_given_up_is_listed(self):
        """A later success may have done the same work, and then the failure need not be listed."""
        for name, key in self.keys.items():
            given_up = {each.runs[-1] for each in key.occurrences if each.end == "given_up"}
            if given_up == self.last_listed.get(name, set()):
                continue
            self.last_listed[name] = given_up
            success = max((run.id for run in self.cron.runs(self.hook, key=name, status="succeeded")), default=0)
            shown = {row["id"] for row in listed(self.cron, "failures", "list", "--key", name)}
            assert {run_id for run_id in given_up if run_id > success} <= shown <= given_up

    def teardown(self):
        self.scripts = []
        for name in self.keys:
            self.cron.cancel(self.hook, key=name)
            self.cron.resume(self.hook, key=name)
        wait_until(lambda: not self.cron.runs(status="running") or not self.cron.run_due())
        self.cron.run_due()  # The last groups end.
        self.cron.cancel("alert")
        self.cron.cancel("summary")


@pytest.mark.slow
@pytest.mark.timeout(1800 if LONG else 180)
def test_every_life_follows_the_rules(store_url, clock):
    program = [sys.executable, "-m", site.__name__]
    with subprocess.Popen(program, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as victims:
        world = World(store_url, clock, victims)
        with closing(world.cron):
            examples = 100 if LONG else 10 if store_url.startswith("sqlite") else 2
            phases = [Phase.generate, Phase.shrink] if LONG else [Phase.generate]
            size = settings(max_examples=examples, stateful_step_count=15, phases=phases)
            run_state_machine_as_test(partial(Life, world), settings=size)
