"""A crontab file as an app: reading it, mailing its lines' output, and following its changes."""
