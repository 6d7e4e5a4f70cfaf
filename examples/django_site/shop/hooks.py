from django.core.management import call_command
from django.db import transaction
from django.db.models import F

from scheduler.integrations.django import cron, fence
from shop.models import Order


@cron.hook("order.remind", retries=3)
def remind(order_id):
    with transaction.atomic():
        fence()
        Order.objects.filter(id=order_id).update(reminders=F("reminders") + 1)


@cron.hook(crontab="30 4 * * *")
def clear_sessions():
    call_command("clearsessions")
