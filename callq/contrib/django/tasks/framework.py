"""The tasks framework that the project uses: Django's own, or its backport."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

_is_backport = not find_spec("django.tasks") or any(
    app.partition(".")[0] == "django_tasks" for app in settings.INSTALLED_APPS
)
_package = "django_tasks" if _is_backport else "django.tasks"
if not find_spec(_package):
    raise ImproperlyConfigured("Before Django 6.0, tasks need the backport. Run: pip install django-tasks")

base: Any = import_module(f"{_package}.base")
exceptions: Any = import_module(f"{_package}.exceptions")
signals: Any = import_module(f"{_package}.signals")
BaseTaskBackend: Any = import_module(f"{_package}.backends.base").BaseTaskBackend
normalize_json: Any = import_module("django_tasks.utils" if _is_backport else "django.utils.json").normalize_json
