from django import forms
from django.core.mail import send_mail
from django.db import transaction
from django.db.models import Sum
from django.http import Http404, JsonResponse
from django.views.decorators.http import require_POST

import callq
from shop import jobs, tasks
from shop.models import Order

try:
    from django.tasks.exceptions import TaskResultDoesNotExist
except ImportError:
    from django_tasks.exceptions import TaskResultDoesNotExist

STOCK = 10
OrderForm = forms.modelform_factory(Order, fields=["email", "quantity"])


@require_POST
@transaction.atomic
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    callq.push(jobs.pack, args=[order.pk])
    send_mail(f"Order {order.pk}", "Thank you for your order.", None, [order.email])
    if Order.objects.aggregate(sold=Sum("quantity"))["sold"] > STOCK:
        # The job and the mail are dropped with the order.
        transaction.set_rollback(True)
        return JsonResponse({"error": "out of stock"}, status=409)
    return JsonResponse({"order": order.pk}, status=201)


@require_POST
def start_report(request):
    return JsonResponse({"report": tasks.count_packed.enqueue().id}, status=202)


def show_report(request, report_id):
    try:
        result = tasks.count_packed.get_result(report_id)
    except TaskResultDoesNotExist:
        raise Http404 from None
    figures = result.return_value if result.status == "SUCCESSFUL" else {}
    return JsonResponse({"status": result.status, **figures})
