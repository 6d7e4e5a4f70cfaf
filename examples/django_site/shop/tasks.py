from scheduler.integrations.django.tasks import policies
from shop.models import Order

try:
    from django.tasks import task
except ImportError:  # Django 5.2
    from django_tasks import task


@task
@policies(retries=3, timeout="1m")
def confirm(order_id):
    order = Order.objects.get(id=order_id)
    order.confirmed = True
    order.save(update_fields=["confirmed"])
    return f"Thank you for ordering a {order.item}."
