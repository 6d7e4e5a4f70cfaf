"""Templates, styles and scripts. The addresses of the last two hold a hash, so browsers may keep them for good."""

import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from werkzeug.wrappers import Request, Response

from scheduler.web.dashboard import run_text, wording
from scheduler.web.site import Site

NAMES = ("dashboard.css", "dashboard.js", "patching.js", "presses.js", "updates.js")


def static_file(site: Site, request: Request, name: str, version: str = "") -> Response:
    # During a deploy, a page of one release may ask a process of the other.
    keep = "max-age=31536000, immutable" if version == files_version() else "no-store"
    headers = {"Cache-Control": keep, "X-Content-Type-Options": "nosniff"}
    return Response(_read(name), headers=headers, mimetype="text/css" if name.endswith(".css") else "text/javascript")


def static_path(name: str) -> str:
    """The hash is a folder, so that it also covers what a script imports."""
    return f"/assets/{files_version()}/{name}"


@cache
def files_version() -> str:
    return hashlib.sha256(b"".join(map(_read, NAMES))).hexdigest()[:12]


@cache
def _read(name: str) -> bytes:
    return files(__package__).joinpath(name).read_bytes()


def load_template(name: str) -> Template:
    return _templates().get_template(name)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=wording.finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(wording.FILTERS, terminal=run_text.as_terminal)
    return environment
