"""A backend for Django's tasks framework, `callq.contrib.django.tasks.Backend`."""

from typing import Any


def __getattr__(name: str) -> Any:
    # Late, as the rest of the plugin works on a Django that has no tasks framework.
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from callq.contrib.django.tasks.backend import Backend

    return Backend
