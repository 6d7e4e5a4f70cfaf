"""A visitor without a browser, and rows as a store would hold them."""

from html.parser import HTMLParser

from werkzeug.test import Client

from scheduler.app import services_of
from scheduler.domain.times import SECOND
from scheduler.store.backfill import Backfill

TOKEN = "correct-horse-battery"
PHONE = {"is_mobile": True, "has_touch": True, "viewport": {"width": 380, "height": 700}}
HOSTILE = """<script>alert(1)</script>"'><img src=x onerror=alert(2)> a/b?c=%2F&d {{ 7*7 }} 🎉"""


class Page(HTMLParser):
    """What a response shows: its text, its elements, and its links and forms by their labels."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.elements, self.links, self.forms, self._texts = [], {}, {}, []
        self._form = self._link = self._button = None
        self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        self._texts.append(" " if tag in ("small", "td", "dd") else "")
        if tag == "form":
            self._form = (attributes["action"], {})
        elif tag == "input" and attributes["type"] == "hidden":
            self._form[1][attributes["name"]] = attributes["value"]
        elif tag == "a":
            self._link = attributes["href"]
        elif tag == "button":
            self._button = attributes

    def handle_data(self, data):
        self._texts.append(data)
        if self._link:
            self.links.setdefault(data.strip(), self._link)
        if self._button is not None:
            self.forms[self._button.get("aria-label", data)] = self._form
        self._link = self._button = None

    def all(self, tag, kind):
        return [found for name, found in self.elements if name == tag and kind in found.get("class", "").split()]

    @property
    def run_ids(self):
        return [int(link["href"].rpartition("/")[2]) for link in self.all("a", "name")]

    @property
    def event_ids(self):
        return [int(label.split()[2]) for label in self.forms if label.startswith("Cancel: ")]


class Visitor:
    def __init__(self, app):
        self.client = Client(app)

    def get(self, address, **query):
        return Page(self.client.get(address, query_string=query or None, follow_redirects=True))

    def press(self, page, label, headers=None, **changes):
        address, fields = page.forms[label]
        return Page(self.client.post(address, data={**fields, **changes}, headers=headers, follow_redirects=True))

    def pages(self, address, **query):
        """The first page, and each that its link to more leads to."""
        yield (page := self.get(address, **query))
        while more := [found["href"] for _, found in page.elements if found.get("rel") == "next"]:
            yield (page := self.get(more[0]))


def set_shield_speed(page, speed):
    """The second for which a new button takes no press is an animation. At 0 it lasts, however slow the machine."""
    if not hasattr(page, "devtools"):
        page.devtools = page.context.new_cdp_session(page)
    page.devtools.send("Animation.enable")
    page.devtools.send("Animation.setPlaybackRate", {"playbackRate": speed})


def run_row(hook, started, seconds=1, late=0, **values):
    """`started` is in Unix seconds; a run without `seconds` has not ended."""
    started_at = round(started * SECOND)
    return {
        "hook": hook,
        "origin_id": 0,
        "event_key": None,
        "args": "[]",
        "kwargs": "{}",
        "attempt": 1,
        "missed": 0,
        "status": "running" if seconds is None else "succeeded",
        "token": "0" * 32,
        "host": "web-1",
        "pid": 4242,
        "due_at": started_at - round(late * SECOND),
        "started_at": started_at,
        "error": None,
        "finished_at": None if seconds is None else started_at + round(seconds * SECOND),
        **values,
    }


def add_runs(cron, rows):
    store = services_of(cron).store

    def add(session):
        store.hooks.add(session, {row["hook"] for row in rows})
        session.execute(store.tables.runs.insert(), rows)

    store.write(add)
    Backfill(store).run()


def add_output(cron, run_id, output):
    store = services_of(cron).store
    store.write(lambda session: store.run_details.put(session, run_id, {"output": output}))


def corrupt(cron, table, row_id, **values):
    store = services_of(cron).store
    table = getattr(store.tables, table)
    store.write(lambda session: session.execute(table.update().where(table.c.id == row_id).values(**values)))
