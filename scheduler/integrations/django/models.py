"""A model for Django to attach the permissions to. It has no table, so the app needs no migration."""

from typing import Any, ClassVar

from django.db import models


class _NoRows(models.Manager[Any]):
    """Keeps ``dumpdata``, which reads every model, away from the table."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class Scheduler(models.Model):
    objects: ClassVar[_NoRows] = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ()
        permissions = (
            ("view_scheduler", "Can view events and runs, with their arguments"),
            ("operate_scheduler", "Can view, run, retry, cancel, pause and resume"),
        )
