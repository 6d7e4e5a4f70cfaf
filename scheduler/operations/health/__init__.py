"""What is wrong, and what to do about it. Checking changes nothing and runs no job."""

from dataclasses import asdict

from scheduler.domain.model import Finding, Health
from scheduler.domain.registry import Registry
from scheduler.domain.settings import Settings
from scheduler.errors import ConfigurationError, StoreUnavailable
from scheduler.locks import Lock
from scheduler.operations.health.events import corrupt_rows, duplicate_events, misfit_events, schedules_ahead
from scheduler.operations.health.probes import lock_findings, misconfigured, probe_lock
from scheduler.operations.health.runs import count_given_up, failure_findings, rewind_findings, run_findings
from scheduler.operations.health.triggers import allow_for_gone_hosts, trigger_findings
from scheduler.operations.reports.inspection import Inspection
from scheduler.operations.reports.overview import Overview, summarize
from scheduler.operations.reports.waiting import Waiting
from scheduler.store import Store
from scheduler.store.failures import Failures
from scheduler.store.rewinds import Rewinds
from scheduler.store.shared_values import LOCK_KINDS, REMOVED_HOOKS

__all__ = ["Finding", "Health", "check_health"]

UNREACHABLE = ("store_unreachable", "lock_unreachable")
_OF_PAST_RUNS = ("crashed", "failing", "given_up", "slow")


def check_health(store: Store, registry: Registry, settings: Settings, *, probe: Lock | None = None) -> Health:
    """A store that is out of reach is a finding, not an exception. ``probe`` is a lock to try, after a write."""
    findings: list[Finding] = []
    try:
        findings += inspect(store, registry, settings)[0].findings
        if probe is not None:
            with store.session() as session:
                Inspection(store, session).try_writing()
    except StoreUnavailable as error:
        advice = "Check that the database is up, and that the URL's account may read and write it."
        findings.append(Finding("store_unreachable", None, "error", f"The store failed: {error}", advice))
    except ConfigurationError as error:
        findings.append(misconfigured(error))
    if probe is not None:
        findings += probe_lock(probe, settings.lease + settings.grace)
    return _ranked(findings)


def report(health: Health) -> dict[str, object]:
    """The JSON that ``check`` and ``/health`` share."""
    return {"ok": health.ok, "findings": [asdict(finding) for finding in health.findings]}


def inspect(store: Store, registry: Registry, settings: Settings, *, brief: bool = False) -> tuple[Health, Overview]:
    """What the store's contents say, and the overview that says it. ``brief`` is for a page, which must be quick."""
    # Until a pass has moved it, a renamed hook's work is stored under its old name.
    known = {**registry.hooks, **{old: registry.hooks[new] for old, new in registry.renamed.items()}}
    with store.session() as session:
        inspection, failures = Inspection(store, session, brief=brief), Failures(store)
        corrupt = inspection.corrupt_events()
        overview = summarize(store, session, registry.hooks, skip_events=[row.id for row in corrupt], exact=False)
        overview.given_up, overview.checked_briefly = count_given_up(failures, session), inspection.reads_less
        findings = [
            *trigger_findings(overview, inspection, Waiting(store, session), known, settings),
            *run_findings(overview, inspection, settings.late_after),
            *rewind_findings(Rewinds(store).last_seen(session), overview.now),
            *lock_findings(store.shared_values.read(session, LOCK_KINDS), overview.now - settings.trigger_gap),
            *duplicate_events(overview, inspection),
            *schedules_ahead(overview, inspection),
            *misfit_events(overview, inspection, registry),
            *corrupt_rows([*corrupt, *inspection.corrupt_runs()]),
        ]
        reported = {finding.hook for finding in findings if finding.kind == "failing"}
        reported |= {finding.hook for finding in findings if (finding.kind, finding.severity) == ("crashed", "error")}
        findings += failure_findings(overview, failures, session, reported)
        removed = store.shared_values.read(session, REMOVED_HOOKS).keys() - known.keys()
    # No later success can clear the last runs of a line that has left its crontab.
    findings = [each for each in findings if each.hook not in removed or each.kind not in _OF_PAST_RUNS]
    findings = allow_for_gone_hosts(findings, overview, known, settings.trigger_gap)
    return _ranked([*registry.findings, *findings]), overview


def _ranked(findings: list[Finding]) -> Health:
    return Health(tuple(sorted(findings, key=lambda finding: (finding.severity != "error", finding.hook or ""))))
