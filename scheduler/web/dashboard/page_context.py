"""One request to the dashboard: its parameters, links under a prefix, cookies, and the answer to it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode
from zoneinfo import ZoneInfo

from werkzeug.wrappers import Request, Response

from scheduler.app import services_of
from scheduler.domain.names import check_name
from scheduler.domain.registry import Hook
from scheduler.domain.times import parse_timezone
from scheduler.errors import InvalidInput
from scheduler.operations.reports.browsing import Browsing
from scheduler.operations.reports.overview import read_leases
from scheduler.store.connection.session import OwnSession, Session
from scheduler.web.dashboard import access, wording
from scheduler.web.dashboard.static_files import load_template, static_path
from scheduler.web.site import Site

UTC_COOKIE = "hookcron_utc"
_ZONE_COOKIE = "hookcron_zone"
_OFFER = re.compile(r"/events/\d+/(restore|run\?version=\w+)", re.ASCII)
_MESSAGE_COOKIE = "hookcron_message"
_LONGEST_MESSAGE = 3000  # quoted; browsers drop a cookie of over 4 KB
OWN_PAGE = re.compile(r"/(hook|timeline|events|runs(/\d+)?)?(\?[!-~]*)?", re.ASCII)


class Answer(Response):
    """What an action ends in: the way back to its page, with a message."""

    said: tuple[str, bool, tuple[str, str] | None]


class PageContext:
    """One request to the dashboard."""

    def __init__(self, site: Site, request: Request) -> None:
        self.site = site
        self.request = request
        self.services = services_of(site.cron)
        self.store = self.services.store
        self.browsing = Browsing(self.store)
        self.csrf = access.csrf_cookie(request) or access.new_csrf_cookie()
        self.authorized = False
        self._allowed: set[str] = set()  # kinds of button
        self._refused: set[tuple[str, str | None]] = set()  # kinds, each with a hook
        self.now: int | None = None
        self.shown_at: int | None = None

    @contextmanager
    def session(self) -> Iterator[OwnSession]:
        """For what a page shows. It first notes the time, which the page then states."""
        with self.store.session() as session:
            self.shown_at = self.store.dialect.now(session)
            self.now = self.shown_at if self.services.settings.clock is None else self.store.now(session)
            yield session

    def silent_holders(self, session: Session) -> dict[str, int]:
        """By its token, when each holder that has fallen silent was last heard from."""
        now, leases = self.now or self.store.now(session), read_leases(self.store, session)
        return {lease.token: now - (lease.read_at - lease.heartbeat_at) for lease in leases if lease.expired}

    def url(self, path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return quote(self.request.script_root) + path + (f"?{urlencode(given, errors='replace')}" if given else "")

    @property
    def back(self) -> str:
        """The page to return to after a form, without the prefix. Never another site's."""
        request = self.request
        here = f"{request.path}?{urlencode(list(request.args.items(multi=True)))}".rstrip("?")
        wanted = request.form.get("back", "") if request.method == "POST" else request.args.get("back", here)
        return wanted if OWN_PAGE.fullmatch(wanted) else "/"

    @property
    def way_back(self) -> str:
        """The address of the page that had the button, and of the button's row."""
        row = self.request.form.get("row", "")
        return self.url(self.back) + (f"#{row}" if re.fullmatch("[a-z]+-[0-9a-f]+", row) else "")

    def may_press(self, address: str) -> bool:
        """A button stands for the rest of its kind, since ``authorize`` may be slow. A refusal is only for its hook."""
        if self.request.environ.get("hookcron.view_only"):
            return False
        address = address.removeprefix(self.url(""))
        kind, hook = re.sub(r"\d+|\?.*", "", address), dict(parse_qsl(address.partition("?")[2])).get("hook")
        if kind not in self._allowed and (kind, hook) not in self._refused:
            if access.would_refuse_post(self.site, self.request, address):
                self._refused.add((kind, hook))
            else:
                self._allowed.add(kind)
        return kind in self._allowed

    def known(self, name: str) -> Hook | None:
        """Also by an old name, under which a renamed hook's work is stored until the next pass."""
        registry = self.services.registry
        return registry.hooks.get(registry.renamed.get(name, name))

    def named_hook(self) -> str:
        if (hook := self.hook()) is None:
            raise InvalidInput("name the hook in the address, with ?hook=")
        return hook

    def hook(self) -> str | None:
        # A form would change a line break in a name, so the list of hooks sends names quoted.
        name = self.request.args.get("hook") or unquote(self.request.values.get("pick", ""))
        return check_name(name, "the hook's name") if name else None

    def number(self, name: str, least: int = 0, most: int = 2**63 - 1) -> int | None:
        text = self.request.values.get(name, "").strip()
        return parse_number(text, name, least, most) if text else None

    def form_shown_at(self) -> int:
        """When the page with the posted form was made, by the database's time."""
        now = self.store.read(self.store.dialect.now)
        return min(self.number("shown") or now, now)

    @property
    def own_zone(self) -> ZoneInfo:
        """The viewer's, if the script has told it."""
        try:
            return parse_timezone(unquote(self.request.cookies[_ZONE_COOKIE]))
        except (KeyError, ValueError):
            return self.services.settings.timezone

    @property
    def times(self) -> wording.Times:
        return wording.Times(parse_timezone("UTC") if UTC_COOKIE in self.request.cookies else self.own_zone, self.now)

    def render(self, template: str, code: int = 200, /, **values: Any) -> Response:
        # A page that updates itself must leave the message to the page that an action leads to, perhaps in another tab.
        is_update = "Hookcron-Update" in self.request.headers
        message = {} if is_update else dict(parse_qsl(self.request.cookies.get(_MESSAGE_COOKIE, "")))
        if not _OFFER.fullmatch(message.get("path", "")):
            message.pop("path", None)
        html = load_template(template).render(
            ctx=self,
            url=self.url,
            times=self.times,
            message=message,
            can_sign_out=access.has_session(self.site, self.request) or self.request.environ.get("hookcron.staff"),
            can_sign_in=self._can_sign_in(),
            admin_url=self.request.environ.get("hookcron.admin_url"),
            may_press=self.may_press,
            static_path=static_path,
            **values,
        )
        response = Response(html, code, mimetype="text/html")
        if message:
            self.set_cookie(response, _MESSAGE_COOKIE, "", 0)
        if access.csrf_cookie(self.request) is None:
            self.set_cookie(response, access.CSRF_COOKIE, self.csrf)
        return response

    def _can_sign_in(self) -> bool:
        """Whether the token would give a viewer the buttons. Django has its own sign-in."""
        has_form = self.site.token is not None and "hookcron.staff" not in self.request.environ
        return has_form and self.authorized and not self.may_press("/pause")

    def go_back(self, message: str, *, good: bool = True, offer: tuple[str, str] | None = None) -> Answer:
        """The message is shown on the next page, and is the body for a caller that follows no redirect.

        ``offer`` is the label and the address of a button beside it.
        """
        message, (label, path) = wording.visible(message), offer or ("", "")
        answer = Answer(message, 303, {"Location": self.way_back}, mimetype="text/plain")
        answer.said = message, good, offer
        fields = {"tone": "good" if good else "note", "label": label, "path": path, "text": message}
        self.set_cookie(answer, _MESSAGE_COOKIE, urlencode(fields)[:_LONGEST_MESSAGE], 60)
        return answer

    def redirect(self, location: str) -> Response:
        return Response("", 303, {"Location": location}, mimetype="text/plain")

    def set_cookie(self, response: Response, name: str, value: str, seconds: int | None = None) -> None:
        request = self.request
        secure = request.is_secure or request.headers.get("X-Forwarded-Proto") == "https"
        path = quote(request.script_root) or "/"
        response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="Lax")


def parse_number(text: str, name: str, least: int = 0, most: int = 2**63 - 1) -> int:
    if not re.fullmatch(r"-?[0-9]{1,19}", text) or not least <= int(text) <= most:
        bounds = "" if most == 2**63 - 1 else f" from {least} to {most}"
        raise InvalidInput(f"{name} must be a whole number{bounds}, not {text[:40]!r}")
    return int(text)
