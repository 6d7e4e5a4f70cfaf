"""The HTTP app's responses to programs."""

import json

from werkzeug.wrappers import Response


def json_response(data: object, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(json.dumps(data) + "\n", status, headers, mimetype="application/json")
