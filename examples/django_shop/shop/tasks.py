"""A task of Django's own tasks framework."""

from django.db.models import Sum

from shop.models import Order

try:
    from django.tasks import task
except ImportError:
    from django_tasks import task


@task(queue_name="reports")
async def count_packed():
    return await Order.objects.filter(is_packed=True).aaggregate(items=Sum("quantity", default=0))
