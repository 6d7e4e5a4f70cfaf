"""The site's URLs, and one that signs a new user in."""

from django.contrib.auth import login, models
from django.http import HttpResponse
from django.urls import path
from shop import urls


def enter(request, name):
    login(request, models.User.objects.create(username=name, is_staff=name == "staff"))
    return HttpResponse()


urlpatterns = [*urls.urlpatterns, path("as/<name>", enter)]
