"""Who may use the dashboard, and whether a POST comes from one of our own pages. Neither needs state on the server."""

import hashlib
import hmac
import re
import secrets
from io import BytesIO
from urllib.parse import urlsplit

from itsdangerous import TimestampSigner
from werkzeug.exceptions import Forbidden, HTTPException
from werkzeug.wrappers import Request

from scheduler.web.site import Site

SESSION_COOKIE = "hookcron_session"
CSRF_COOKIE = "hookcron_csrf"
SESSION_SECONDS = 12 * 3600


def is_token(site: Site, given: str) -> bool:
    return site.token is not None and _same(given.strip(), site.token)


def new_session(token: str) -> str:
    return _signer(token).sign(secrets.token_hex(8)).decode()


def has_session(site: Site, request: Request) -> bool:
    # A dashboard at a parent path sends its cookie along with ours.
    cookies = request.cookies.getlist(SESSION_COOKIE)
    return site.token is not None and any(_signer(site.token).validate(each, SESSION_SECONDS) for each in cookies)


def is_authorized(site: Site, request: Request) -> bool:
    if site.has_token(request) or has_session(site, request):
        return True
    # Only True will do: an async function's coroutine, or a method that was not called, is truthy too.
    return site.authorize is not None and site.authorize(request) is True


def would_refuse_post(site: Site, request: Request, address: str) -> bool:
    """Asks ``authorize`` about a button before it is shown. A redirect, as to a second factor, is no refusal."""
    path, _, query = address.partition("?")
    origin = request.host_url.rstrip("/")
    press = like(request, REQUEST_METHOD="POST", PATH_INFO=path, QUERY_STRING=query, HTTP_ORIGIN=origin)
    press.environ["hookcron.trial"] = True
    try:
        return not is_authorized(site, press)
    except HTTPException as error:
        return error.code in (401, 403, 404, 405)
    except Exception:  # It may need what only a real press has, and is asked again then.
        return False


def like(request: Request, **changes: str) -> Request:
    """A request of the same visitor, without a body."""
    return Request({**request.environ, "CONTENT_LENGTH": "0", "wsgi.input": BytesIO(), **changes})


def csrf_cookie(request: Request) -> str | None:
    value = request.cookies.get(CSRF_COOKIE, "")
    return value if re.fullmatch("[0-9a-f]{32}", value) else None


def new_csrf_cookie() -> str:
    return secrets.token_hex(16)


def check_post(site: Site, request: Request) -> None:
    """The form must repeat a cookie. A sibling domain could plant that cookie, so the origin counts too."""
    if not _is_same_origin(request):
        raise Forbidden(
            "The form was sent from another site, so nothing was changed. "
            "If the dashboard is behind a proxy, have it pass the Host header on."
        )
    cookie = csrf_cookie(request)
    if not site.has_token(request) and (cookie is None or not _same(request.form.get("csrf", ""), cookie)):
        raise Forbidden(
            "The form is out of date, or cookies are blocked, so nothing was changed. Reload the page and try again."
        )


def _is_same_origin(request: Request) -> bool:
    if (fetched_from := request.headers.get("Sec-Fetch-Site")) is not None:
        return fetched_from in ("same-origin", "none")
    # Browsers leave that header out over plain HTTP.
    if request.origin is None:
        return True
    try:
        origin = urlsplit(request.origin)
    except ValueError:
        return False
    hosts = {request.host.lower(), request.headers.get("X-Forwarded-Host", "").lower()} - {""}
    return origin.netloc in hosts or origin.hostname in hosts  # nginx's $host has no port.


def _signer(token: str) -> TimestampSigner:
    return TimestampSigner(token, salt=SESSION_COOKIE, key_derivation="hmac", digest_method=hashlib.sha256)


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
