"""Wrap each sync job in a database transaction: it commits if the job returns, and rolls back if it raises."""

import sqlite3
from contextlib import closing
from contextvars import ContextVar

import callq

database = ContextVar("database")


@callq.filter("callq/callable")
def in_transaction(function):
    def run(*args, **kwargs):
        with closing(sqlite3.connect(callq.plugin_settings("transaction")["path"])) as connection, connection:
            database.set(connection)
            return function(*args, **kwargs)

    return run
