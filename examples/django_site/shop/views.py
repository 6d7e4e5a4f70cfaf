from django.db import transaction
from django.http import Http404, JsonResponse
from django.views.decorators.csrf import csrf_exempt

from scheduler import InvalidInput
from scheduler.integrations.django import cron
from shop.hooks import remind
from shop.models import Order
from shop.tasks import confirm

try:
    from django.tasks.exceptions import TaskResultDoesNotExist
except ImportError:  # Django 5.2
    from django_tasks.exceptions import TaskResultDoesNotExist


@csrf_exempt  # So that curl can try it.
def orders(request):
    if request.method != "POST":
        return JsonResponse(list(Order.objects.order_by("id").values()), safe=False)
    try:
        with transaction.atomic():  # The order, its task and its reminder are stored together, or none is.
            order = Order.objects.create(item=request.POST.get("item", "book"))
            result = confirm.enqueue(order.id)
            cron.schedule(remind, [order.id], delay=request.POST.get("delay", "24h"), key=f"order:{order.id}")
    except InvalidInput as error:
        return JsonResponse({"error": str(error)}, status=400)
    return JsonResponse({"id": order.id, "confirmation": f"/confirmations/{result.id}"}, status=201)


def confirmation(request, result_id):
    try:
        result = confirm.get_result(result_id)
    except TaskResultDoesNotExist:
        raise Http404 from None
    text = result.return_value if result.status == "SUCCESSFUL" else None
    return JsonResponse({"status": result.status, "text": text})
