"""Only the URLs import it."""

from reusable.interface import task
from shop.urls import urlpatterns  # noqa: F401


@task
def hidden():
    pass


@task(isolate=True)
def hidden_and_isolated():
    pass
