from django.contrib import admin
from django.urls import include, path

from shop import views

urlpatterns = [
    path("orders", views.orders),
    path("confirmations/<result_id>", views.confirmation),
    path("cron/", include("scheduler.integrations.django.urls")),
    path("admin/", admin.site.urls),
]
