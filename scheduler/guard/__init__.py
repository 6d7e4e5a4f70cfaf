"""The guard, which makes a hook run alone: a lock plus a lease, the takeover of a silent holder, and ``cron.lock``."""
