"""The timeline: which window to show, and where its bars go. Positions are percentages of its width."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from werkzeug.wrappers import Response

from scheduler.domain.times import DAY, HOUR, LAST_INSTANT, MINUTE, SECOND, to_micros
from scheduler.errors import InvalidInput
from scheduler.operations.reports.timeline import Lane, RunGroup, Timeline
from scheduler.web.dashboard.page_context import PageContext
from scheduler.web.dashboard.wording import SILENT, Times, duration, is_repeated, status_class, status_label

# Each span's length, and the step between the ticks on its axis.
SPANS = {
    "1m": (MINUTE, 15 * SECOND),
    "15m": (15 * MINUTE, 3 * MINUTE),
    "1h": (HOUR, 10 * MINUTE),
    "6h": (6 * HOUR, HOUR),
    "24h": (DAY, 4 * HOUR),
    "7d": (7 * DAY, DAY),
    "30d": (30 * DAY, 5 * DAY),
}
_ZOOM = {"15m": "1m", "1h": "1m", "6h": "15m", "24h": "15m", "7d": "6h", "30d": "24h"}
_LANES = 25
_ROWS = 8  # Runs that overlap are stacked, up to this many.
_NOTABLY_LATE = MINUTE
_SHORTEST_LATE_LINE = 1.2
_TOP, _HEIGHT = 8, 20
_UNCERTAIN = {SILENT: " or more.", "crashed": " or less."}  # A crashed run's end is only when somebody noticed.


class Bar(NamedTuple):
    status: str
    x: float
    width: float
    y: float
    height: float
    due_x: float | None  # where its line of lateness starts, if that is long enough to see
    waited: bool
    group: bool
    title: str
    href: str


@dataclass(frozen=True)
class Window:
    ctx: PageContext
    times: Times
    span: str
    since: int
    until: int
    now: int
    kept: dict[str, Any]  # what every link to another window carries along
    last_heard: dict[str, int]

    def x(self, instant: int) -> float:
        return round(100 * min(max((instant - self.since) / (self.until - self.since), 0), 1), 3)

    def link(self, span: str, until: int | None, **changes: object) -> str:
        until = None if until is None or until >= self.now else max(until, 0)
        return self.ctx.url("/timeline", span=span, until=until, **{**self.kept, **changes})

    def ticks(self) -> Iterator[tuple[float, str]]:
        """On round times of the wall clock, also across a change of the clocks."""
        step, start = SPANS[self.span][1], self.times.local(self.since)
        assert start is not None
        midnight = start.replace(hour=0, minute=0, second=0, microsecond=0)
        first = (start - midnight) // timedelta(microseconds=step)
        walls = [midnight + timedelta(microseconds=n * step) for n in range(first - 10, first + 10)]
        repeats = [wall.replace(fold=1) for wall in walls if is_repeated(wall)]
        for instant in sorted(set(map(to_micros, walls + repeats))):
            if (moment := self.times.local(instant)) is not None and 3 <= self.x(instant) <= 97:
                is_day = step >= DAY or (step >= HOUR and moment.hour == 0)
                clock = f"{moment:%H:%M:%S}" if step < MINUTE else f"{moment:%H:%M}"
                zone = f" {moment:%Z}" if is_repeated(moment) else ""
                yield self.x(instant), f"{moment.day} {moment:%b}" if is_day else clock + zone

    def bars(self, lane: Lane) -> list[Bar]:
        """Unsuccessful runs come last, so that nothing is drawn over them."""
        groups = (self._group(status, group) for (_, status), group in sorted(lane.groups.items()))
        return sorted([*self._runs(lane.runs), *groups], key=lambda bar: bar.status != "succeeded")

    def summary(self, lane: Lane) -> str:
        counts = Counter(map(self._status, lane.runs))
        for (_, status), group in lane.groups.items():
            counts[status] += group.runs
        total = f"{counts.total():,}{'+' if lane.uncounted_until else ''} run{'' if counts.total() == 1 else 's'}"
        others = [f"{n:,} {status_label(each).lower()}" for each, n in counts.most_common() if each != "succeeded"]
        late = [*(run.started_at - run.due_at for run in lane.runs), *(group.latest for group in lane.groups.values())]
        if (latest := max(late, default=0)) >= _NOTABLY_LATE:
            others.append(f"up to {duration(latest - latest % MINUTE)} late")
        return ", ".join([total, *others]) if counts or lane.uncounted_until else "No runs"

    def due_since(self, lane: Lane) -> int | None:
        """Since when the lane had an event that was due and had not started by the window's end."""
        times = (lane.first_due, lane.overdue_since)
        return min((each for each in times if type(each) is int and each < self.until), default=None)

    def _status(self, run: Any) -> str:
        return SILENT if run.finished_at is None and run.token in self.last_heard else str(run.status)

    def _end(self, run: Any) -> int:
        if run.finished_at is not None:
            return int(run.finished_at)
        return max(self.last_heard.get(run.token, self.now), int(run.started_at))

    def _runs(self, runs: list[Any]) -> Iterator[Bar]:
        ends: list[int] = []
        rows = []
        for run in runs:
            end = self._end(run)
            row = next((n for n, taken in enumerate(ends) if taken <= run.started_at), len(ends))
            ends[row : row + 1] = [end]
            rows.append((run, end, row % _ROWS))
        height, previous = _HEIGHT / min(len(ends) or 1, _ROWS), None
        for run, end, row in rows:
            late, x = run.started_at - run.due_at, self.x(run.started_at)
            status = self._status(run)
            title = f"Run {run.id}: {status_label(status).lower()}. Began {self.times.at(run.started_at)}, "
            title += f"{duration(max(late, 0))} late; took {duration(max(end - run.started_at, 0))}"
            title += _UNCERTAIN.get(status, " so far." if run.finished_at is None else ".")
            # But for the guard, these two would have overlapped.
            waited = previous is not None and run.due_at < previous[1] <= run.started_at
            if previous is not None and waited:
                title += f" It was due before run {previous[0]} ended."
            due_x = self._late_from(run.started_at, late, 0.15)
            yield Bar(
                status_class(status),
                x,
                round(max(self.x(end) - x, 0), 3),
                round(_TOP + row * height, 1),
                round(height - (len(ends) > 1), 1),
                due_x,
                waited,
                False,
                title,
                self.ctx.url(f"/runs/{run.id}"),
            )
            previous = (run.id, end)

    def _late_from(self, started_at: int, late: int, shortest: float) -> float | None:
        """Lateness that matters is drawn long enough to see, however wide the window."""
        x, due_x = self.x(started_at), self.x(started_at - late)
        if late >= _NOTABLY_LATE and x > 0:
            return round(max(min(due_x, x - _SHORTEST_LATE_LINE), 0), 3)
        return due_x if x - due_x >= shortest else None

    def _group(self, status: str, group: RunGroup) -> Bar:
        x, zoom = self.x(group.started_at), _ZOOM.get(self.span)
        title = f"{group.runs:,} {status_label(status).lower()} from {self.times.at(group.started_at)} to "
        title += f"{self.times.at(group.finished_at)}, up to {duration(max(group.latest, 0))} late."
        if zoom is None or group.runs == 1:
            href = self.ctx.url(f"/runs/{group.first_id}")
        else:
            href = self.link(zoom, group.started_at + SPANS[zoom][0] * 9 // 10)
        due_x = self._late_from(group.started_at, group.latest, 1)
        # Unsuccessful runs take the upper half, so that a few failures do not hide many successes.
        height = _HEIGHT if status == "succeeded" else _HEIGHT / 2
        width = round(max(self.x(group.finished_at) - x, 0), 3)
        return Bar(status_class(status), x, width, _TOP, height, due_x, False, True, title, href)


def timeline(ctx: PageContext) -> Response:
    services, span = ctx.services, ctx.request.args.get("span", "").strip().lower() or "6h"
    if span not in SPANS:
        raise InvalidInput(f"span must be one of {', '.join(SPANS)}")
    hook, skip, until = ctx.hook(), ctx.number("skip") or 0, ctx.number("until", 0, LAST_INSTANT)
    length = SPANS[span][0]
    with ctx.session() as session:
        now = ctx.now or 0
        stored = ctx.store.hooks.read(session)
        until = now if until is None else min(until, now)
        names = [hook] if hook else sorted({*ctx.browsing.hook_names(session), *services.registry.hooks})
        slots = {name: stored[name].concurrency if name in stored else 1 for name in names[skip : skip + _LANES]}
        lanes, before = Timeline(ctx.store, session).lanes(slots, until - length, until, now)
        last_heard = ctx.silent_holders(session)
    window = Window(ctx, ctx.times, span, until - length, until, now, {"hook": hook, "skip": skip or None}, last_heard)
    return ctx.render(
        "timeline.html",
        window=window,
        lanes=lanes,
        spans=SPANS,
        length=length,
        hook=hook,
        skip=skip,
        page=_LANES,
        hooks=len(names),
        before=None if until == now else before,
        paused={name for name, row in stored.items() if row.paused},
    )
