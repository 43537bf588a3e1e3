"""Run jobs in a Django project: its settings, transactions, connections, mail and tasks."""

from callq.contrib.django.startup import start

# Django imports this as an app, and callq as a plugin. Either may come first.
start()
