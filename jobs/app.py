"""The site's scheduler."""

from jobs import settings
from scheduler import Scheduler

cron = Scheduler(settings.store_url())
