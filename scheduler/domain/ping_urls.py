"""A monitor's URL, in Healthchecks' form. Whoever knows it can forge pings, so no message here repeats it."""

from urllib.parse import urlsplit

from scheduler.errors import InvalidInput


def check_ping_url(given: object) -> str:
    url = given.strip() if isinstance(given, str) else ""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not (url.isascii() and url.isprintable()) or " " in url:
        raise InvalidInput("ping must be an http:// or https:// URL, with spaces and non-ASCII letters percent-encoded")
    if parts.username is not None:
        raise InvalidInput("ping cannot hold a user name or password: use the URL that has the secret in its path")
    return url


def with_signal(url: str, signal: str) -> str:
    """``signal`` is "start", "fail", or "" for success."""
    parts = urlsplit(url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{signal}").geturl() if signal else url
