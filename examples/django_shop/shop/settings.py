import os
from pathlib import Path

import django

BASE_DIR = Path(__file__).parents[1]
SECRET_KEY = "for this example only"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DEFAULT_FROM_EMAIL = "shop@example.com"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "shop.db"}}

INSTALLED_APPS = ["callq.contrib.django", "shop"]
if django.VERSION < (6, 0):
    INSTALLED_APPS.append("django_tasks")

CALLQ = {
    "url": f"sqlite:///{BASE_DIR}/jobs.db",
    "jobs": {"callq.contrib.mail.*": {"queue": "mail"}},
}
TASKS = {"default": {"BACKEND": "callq.contrib.django.tasks.Backend", "QUEUES": ["default", "reports"]}}

backend, port = "callq.contrib.django.mail.EmailBackend", int(os.environ.get("SHOP_SMTP_PORT", "8025"))
if django.VERSION < (6, 1):
    EMAIL_BACKEND, EMAIL_HOST, EMAIL_PORT = backend, "127.0.0.1", port
else:
    MAILERS = {"default": {"BACKEND": backend, "OPTIONS": {"host": "127.0.0.1", "port": port}}}
