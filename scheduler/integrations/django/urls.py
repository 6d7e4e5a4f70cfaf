"""The dashboard for ``include()``, behind staff sign-in. With a token set, also the HTTP app's other routes."""

from io import BytesIO
from typing import Any

from django.conf import settings
from django.contrib.auth import logout
from django.contrib.auth.views import redirect_to_login
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseForbidden
from django.http.response import HttpResponseBase
from django.urls import NoReverseMatch, re_path, reverse
from django.utils.encoding import escape_uri_path
from django.views.decorators.csrf import csrf_exempt

from scheduler.integrations.django.project import cron, read_settings
from scheduler.web import create_app

app_name = "hookcron"
_TOKEN = read_settings().get("token")
# Made as the URLs load, so that a missing extra is reported by every manage.py check.
_APP = create_app(cron, token=_TOKEN, authorize=lambda request: request.environ["hookcron.staff"])
_VIEW, _OPERATE = "hookcron.view_scheduler", "hookcron.operate_scheduler"
_POSTS_THAT_CHANGE_NOTHING = ("events/search", "runs/search", "sign-out")


@csrf_exempt  # The app guards its own forms.
def dashboard(request: HttpRequest, path: str = "") -> HttpResponseBase:
    from werkzeug.test import run_wsgi_app

    user: Any = request.user
    may_view, may_operate = _rights(user)
    only_looks = request.method in ("GET", "HEAD") or path in _POSTS_THAT_CHANGE_NOTHING
    allowed = may_view if only_looks else may_operate
    if not allowed and not (_TOKEN and "Authorization" in request.headers):
        if user.is_authenticated:
            # Not PermissionDenied, since Django's own page for that leaves the message out.
            reason = f"This is for staff who have the permission {_VIEW if only_looks else _OPERATE}."
            return HttpResponseForbidden(reason, content_type="text/plain; charset=utf-8")
        return redirect_to_login(_page_of(request, path), _admin_url("login") or str(settings.LOGIN_URL))
    environ = {**_environ(request, path), "hookcron.staff": allowed, "hookcron.admin_url": _admin_url("index")}
    environ["hookcron.view_only"] = may_view and not may_operate
    body, status, headers = run_wsgi_app(_APP, environ, buffered=True)
    if path == "sign-out" and status.startswith("303"):  # The app has checked the form.
        logout(request)
    response = HttpResponse(b"".join(body), status=int(status[:3]))
    for name, value in headers:
        if name.lower() == "set-cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


def _rights(user: Any) -> tuple[bool, bool]:
    """Whether the user may view, and whether operate."""
    is_staff = bool(user.is_active and user.is_staff)
    if not is_staff or not read_settings().get("permissions", True):
        return is_staff, is_staff
    may_operate = bool(user.has_perm(_OPERATE))
    return may_operate or bool(user.has_perm(_VIEW)), may_operate


def _page_of(request: HttpRequest, path: str) -> str:
    """Where to return after signing in. A button's own address is no page."""
    if request.method != "POST":
        return request.get_full_path()
    from scheduler.web.dashboard.page_context import OWN_PAGE

    back = request.POST.get("back", "")
    return escape_uri_path(request.path.removesuffix(path)) + (back[1:] if OWN_PAGE.fullmatch(back) else "")


def _admin_url(name: str) -> str | None:
    try:
        return reverse(f"admin:{name}")
    except NoReverseMatch:
        return None


def _environ(request: HttpRequest, path: str) -> dict[str, Any]:
    """Host and scheme are as Django sees them, which may be from behind a proxy."""
    body = request.body
    return {
        **request.META,
        "SCRIPT_NAME": request.path.removesuffix(path).removesuffix("/").encode().decode("latin-1"),
        "PATH_INFO": f"/{path}".encode().decode("latin-1"),
        "HTTP_HOST": request.get_host(),
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": BytesIO(body),
        "wsgi.url_scheme": request.scheme,
    }


vars(dashboard)["login_required"] = False  # LoginRequiredMiddleware would refuse requests that carry only the token.
for alias in connections:
    # It waits for runs, which must not wait in turn for the request's transaction.
    transaction.non_atomic_requests(using=alias)(dashboard)

urlpatterns = [re_path(r"^$", dashboard, name="dashboard"), re_path(r"^(?P<path>.+)$", dashboard)]
