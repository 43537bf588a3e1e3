"""The entry in INSTALLED_APPS."""

from django.apps import AppConfig


class CallqConfig(AppConfig):  # type: ignore[misc]
    name = "callq.contrib.django"
    label = verbose_name = "callq"
