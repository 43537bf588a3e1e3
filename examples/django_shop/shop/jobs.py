"""A plain callq job: any function will do."""

from shop.models import Order


def pack(order_id):
    Order.objects.filter(pk=order_id).update(is_packed=True)
