"""hookcron: a WP-Cron-style scheduler. Each event runs once, and each hook runs alone."""

from scheduler.app import Scheduler
from scheduler.domain.arguments import Call, call
from scheduler.domain.model import Event, Finding, GiveUp, Group, Health, Progress, Run, Snooze, Summary
from scheduler.domain.policies import EventSpec
from scheduler.errors import (
    ConfigurationError,
    EventExists,
    InvalidInput,
    LockBusy,
    LockUnavailable,
    NotInRun,
    RunDisplaced,
    SchedulerError,
    StoreUnavailable,
)
from scheduler.execution.current_run import CurrentRun, RunLogFilter, current_run

__all__ = [
    "Call",
    "ConfigurationError",
    "CurrentRun",
    "Event",
    "EventExists",
    "EventSpec",
    "Finding",
    "GiveUp",
    "Group",
    "Health",
    "InvalidInput",
    "LockBusy",
    "LockUnavailable",
    "NotInRun",
    "Progress",
    "Run",
    "RunDisplaced",
    "RunLogFilter",
    "Scheduler",
    "SchedulerError",
    "Snooze",
    "StoreUnavailable",
    "Summary",
    "call",
    "current_run",
]
