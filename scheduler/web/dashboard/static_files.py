"""The style sheet and the script. Their addresses hold their hashes, so browsers may keep them for good."""

import hashlib
from functools import cache
from importlib.resources import files

from werkzeug.wrappers import Request, Response

from scheduler.web.site import Site

_TYPES = {"/dashboard.css": "text/css", "/dashboard.js": "text/javascript"}


def static_file(site: Site, request: Request) -> Response:
    headers = {"Cache-Control": "max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}
    return Response(_read(request.path), headers=headers, mimetype=_TYPES[request.path])


@cache
def file_version(path: str) -> str:
    return hashlib.sha256(_read(path)).hexdigest()[:12]


@cache
def _read(path: str) -> bytes:
    return files(__package__).joinpath(path[1:]).read_bytes()
