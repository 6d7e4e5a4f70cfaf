"""The hooks of a small site, and the default app of a checkout. README.md beside this file has the settings."""

from jobs.app import cron
from jobs.newsletter import send_newsletter
from jobs.sample import seed
from jobs.subscribers import import_subscribers
from jobs.translations import resync

__all__ = ["cron", "import_subscribers", "resync", "seed", "send_newsletter"]
