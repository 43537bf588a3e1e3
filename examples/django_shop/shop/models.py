from django.db import models


class Order(models.Model):
    email = models.EmailField()
    quantity = models.PositiveIntegerField()
    is_packed = models.BooleanField(default=False)
