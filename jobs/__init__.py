"""The hooks of a small site, and the default app of a checkout. README.md beside this file has the settings."""

from jobs.app import cron
from jobs.customers import customer_changed, sync_all_customers, sync_customer
from jobs.newsletter import send_newsletter
from jobs.sample import seed
from jobs.subscribers import import_subscribers
from jobs.translations import resync

__all__ = [
    "cron",
    "customer_changed",
    "import_subscribers",
    "resync",
    "seed",
    "send_newsletter",
    "sync_all_customers",
    "sync_customer",
]
