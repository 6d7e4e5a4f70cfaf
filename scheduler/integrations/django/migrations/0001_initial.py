from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="Scheduler",
            fields=[("id", models.AutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID"))],
            options={
                "managed": False,
                "base_manager_name": "objects",
                "default_permissions": (),
                "permissions": (
                    ("view_scheduler", "Can view events and runs, with their arguments"),
                    ("operate_scheduler", "Can view, run, retry, cancel, pause and resume"),
                ),
            },
        ),
        migrations.CreateModel(
            name="OutboxEntry",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("store_id", models.CharField(max_length=32)),
                ("write", models.TextField()),
            ],
            options={"db_table": "hookcron_outbox", "default_permissions": ()},
        ),
    )
