"""Metrics for Prometheus. All are read from the store, so every worker gives the same answer."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler.domain.model import STATUSES
from scheduler.domain.times import SECOND
from scheduler.operations.reports.overview import HookSummary, Overview, read_overview
from scheduler.services import Services
from scheduler.store.run_stats import BUCKET_SECONDS

_OUTCOMES = [status for status in STATUSES if status != "running"]
# An expired run called nothing, and a crashed one ended some time before anybody noticed.
_TIMED = ("succeeded", "failed", "timed_out", "snoozed", "cancelled")
_BOUNDS = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]


class StoreCollector(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        overview = read_overview(self._services.store, self._services.registry.hooks)
        yield from _gauges(overview)
        yield _outcomes(overview)
        yield _durations(overview)


def _gauges(overview: Overview) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, read: Callable[[HookSummary], float | None]) -> Metric:
        family = GaugeMetricFamily(f"hookcron_{name}", meaning, labels=["hook"])
        for hook in overview.hooks.values():
            if (value := read(hook)) is not None:
                family.add_metric([hook.name], value)
        return family

    def lateness(hook: HookSummary) -> float:
        return max(0, overview.now - hook.next_event.due_at) / SECOND if hook.next_event else 0

    def last_success(hook: HookSummary) -> float | None:
        return _seconds(hook.last_success.finished_at) if hook.last_success else None

    yield gauge("pending_events", "Events that wait, due or not.", lambda hook: hook.pending)
    yield gauge("due_events", "Events whose time has come.", lambda hook: hook.due)
    yield gauge("oldest_lateness_seconds", "How long the oldest due event has waited.", lateness)
    yield gauge("open_runs", "Runs whose callback may be alive.", lambda hook: len(hook.open_runs))
    yield gauge("paused", "1 while the hook is paused.", lambda hook: int(hook.paused))
    yield gauge("last_success_timestamp_seconds", "When the last successful run ended.", last_success)
    yield gauge("last_pass_timestamp_seconds", "When a trigger last looked for it.", lambda h: _seconds(h.seen_at))


def _outcomes(overview: Overview) -> Metric:
    counts: Counter[tuple[str, str]] = Counter()
    for stat in overview.run_stats:
        counts[stat.hook, stat.status] += stat.runs
    family = CounterMetricFamily("hookcron_runs", "Finished runs, pruned ones included.", labels=["hook", "status"])
    # Zeros too: increase() misses the first step of a series that appears at one.
    for name in overview.hooks:
        for status in _OUTCOMES:
            family.add_metric([name, status], counts[name, status])
    return family


def _durations(overview: Overview) -> Metric:
    counts: Counter[tuple[str, int]] = Counter()
    micros: Counter[str] = Counter()
    for stat in overview.run_stats:
        if stat.status in _TIMED:
            counts[stat.hook, stat.bucket] += stat.runs
            micros[stat.hook] += stat.micros
    family = HistogramMetricFamily("hookcron_run_duration_seconds", "How long callbacks ran.", labels=["hook"])
    for name in overview.hooks:
        totals = accumulate(counts[name, bucket] for bucket in range(len(_BOUNDS)))
        family.add_metric([name], list(zip(_BOUNDS, totals, strict=True)), micros[name] / SECOND)
    return family


def _seconds(micros: int | None) -> float | None:
    return None if micros is None else micros / SECOND
