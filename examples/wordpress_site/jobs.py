"""A WordPress site's cron under the guard. Every web host runs `hookcron tick` or `hookcron work` in this folder.

The site's wp-config.php needs `define('DISABLE_WP_CRON', true);`, or page visits start wp-cron.php too.
"""

import os

from scheduler import Scheduler

# HOOKCRON_URL names a database on the site's own MySQL or MariaDB server, which is where PHP takes its locks.
cron = Scheduler(lock_names="plain")

# One command for the whole site. WordPress keeps all events in one option, so two of its hooks that run side by side
# lose the events that they schedule.
cron.command(
    "wp-cron",
    ["php", "wp-cron.php"],
    cwd=os.environ.get("WP_ROOT", "/usr/share/wordpress"),
    env={"HTTP_HOST": os.environ.get("WP_HOST", "localhost")},  # Debian's wp-config.php chooses the site by it.
    every="1m",
    timeout="30m",
)


@cron.hook("site_i18n_resync_batch", every="hourly")
def resync_translations() -> None:
    """A job on its way from PHP. It never runs while PHP holds GET_LOCK('site_i18n_resync_batch', 0)."""
    print("resyncing translations")
