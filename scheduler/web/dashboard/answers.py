"""The same request gets the same answer, so a second press or a lost answer neither repeats nor hides what was done."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress

from werkzeug.exceptions import GatewayTimeout
from werkzeug.wrappers import Response

from scheduler.errors import StoreUnavailable
from scheduler.store.answers import Answers
from scheduler.web.dashboard.page_context import Answer, PageContext

_WAIT_SECONDS = 10
_POLL_SECONDS = 0.1


def remembered(action: Callable[..., Response]) -> Callable[..., Response]:
    def view(ctx: PageContext, *ids: int) -> Response:
        request = ctx.request
        if "shown" not in request.form:  # A question, or a script's request: only a page's form can come twice.
            return action(ctx, *ids)
        asked = ascii((request.full_path, sorted(request.form.items())))
        key, answers = hashlib.sha256(asked.encode()).hexdigest()[:32], Answers(ctx.services.store)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (turn := answers.ask(key)).is_first:
            if turn.answer is not None:
                message, good, offer = json.loads(turn.answer)
                return ctx.go_back(message, good=good, offer=offer)
            if time.monotonic() > deadline:
                raise GatewayTimeout(
                    "Your first press is still being carried out, or was cut off. "
                    "Try again, or reload the page to see what has been done."
                )
            time.sleep(_POLL_SECONDS)
        response = None
        try:
            return (response := action(ctx, *ids))
        finally:
            with suppress(StoreUnavailable):
                if isinstance(response, Answer):
                    answers.keep(key, json.dumps(response.said))
                else:  # An error or a question, which may be asked again.
                    answers.forget(key)

    return view
