"""hookcron as a Django app: ``cron`` is the project's Scheduler, set up from its settings."""

from scheduler.integrations.django.middleware import Middleware, with_lifespan
from scheduler.integrations.django.project import cron
from scheduler.integrations.django.transactions import fence

__all__ = ["Middleware", "cron", "fence", "with_lifespan"]
