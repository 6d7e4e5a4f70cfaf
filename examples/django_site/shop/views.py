from django.db import transaction
from django.http import JsonResponse
from django.views.decorators.csrf import csrf_exempt

from scheduler import InvalidInput
from scheduler.integrations.django import cron
from shop.hooks import remind
from shop.models import Order


@csrf_exempt  # So that curl can try it.
def orders(request):
    if request.method != "POST":
        return JsonResponse(list(Order.objects.order_by("id").values()), safe=False)
    try:
        with transaction.atomic():  # The order and its reminder are stored together, or neither is.
            order = Order.objects.create(item=request.POST.get("item", "book"))
            cron.schedule(remind, [order.id], delay=request.POST.get("delay", "24h"), key=f"order:{order.id}")
    except InvalidInput as error:
        return JsonResponse({"error": str(error)}, status=400)
    return JsonResponse({"id": order.id}, status=201)
