"""Sample content, so that the hooks have work to do."""

import json
from itertools import cycle

from jobs import settings
from jobs.site import open_site
from jobs.subscribers import save_subscribers
from jobs.translations import save_translation

_TEXTS = {
    "en": ("Today on the site", "Here is what changed since yesterday.", "Page {}"),
    "de": ("Heute auf der Website", "Das hat sich seit gestern geändert.", "Seite {}"),
    "fr": ("Aujourd'hui sur le site", "Voici ce qui a changé depuis hier.", "Page n° {}"),
}


def seed(pages: int = 100, subscribers: int = 6, customers: int = 8) -> None:
    """Saves the newsletter's texts and each page's title in three languages, adds subscribers, and fills var/crm.

    Calling it again adds nothing, but leaves every translation to be published anew.
    """
    readers = {
        f"reader{number}@example.com": locale for number, locale in zip(range(1, subscribers + 1), cycle(_TEXTS))
    }
    with open_site() as engine, engine.begin() as connection:
        for locale, (subject, body, title) in _TEXTS.items():
            save_translation(connection, locale, "newsletter.subject", subject)
            save_translation(connection, locale, "newsletter.body", body)
            for page in range(1, pages + 1):
                save_translation(connection, locale, f"page.{page}.title", title.format(page))
        save_subscribers(connection, readers)
    _fill_crm(range(1, customers + 1))


def _fill_crm(ids: range) -> None:
    (settings.DEFAULT_CRM / "customers").mkdir(parents=True, exist_ok=True)
    for number in ids:
        record = {"name": f"Customer {number}", "plan": "free" if number % 3 else "paid"}
        (settings.DEFAULT_CRM / "customers" / f"{number}.json").write_text(json.dumps(record))
    (settings.DEFAULT_CRM / "customers.json").write_text(json.dumps(list(ids)))
