"""The HTTP app's answers to programs."""

import json

from werkzeug.wrappers import Response


def json_answer(data: object, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(json.dumps(data) + "\n", status, headers, mimetype="application/json")
