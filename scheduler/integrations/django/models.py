"""The outbox's table, and a model without a table for Django to attach the permissions to."""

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


class OutboxEntry(models.Model):
    id: "models.BigAutoField[int, int]" = models.BigAutoField(primary_key=True)
    store_id: "models.CharField[str, str]" = models.CharField(max_length=32)  # Sites may share a database.
    write: "models.TextField[str, str]" = models.TextField()  # JSON

    class Meta:
        db_table = "hookcron_outbox"
        default_permissions = ()
