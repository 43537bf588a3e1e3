"""The SQLite dialect: one connection for each file in a process, behind a lock."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from msgspec import json

from callq import hooks
from callq.errors import StoreError, StoreUnavailable
from callq.stores.contract import PATIENCE, Broker
from callq.stores.sql.database import Database, Mode
from callq.stores.sql.store import SqlStore
from callq.stores.urls import Address

T = TypeVar("T")

# Nothing wakes another process, so an idle worker looks this often. At twice the rate, it can take 1% of a core.
POLL = 0.05
MEMORY = ":memory:"
_PRAGMAS = """
    PRAGMA journal_mode=WAL; PRAGMA fullfsync=ON; PRAGMA cache_size=-16000; PRAGMA temp_store=MEMORY;
    PRAGMA secure_delete=FAST
"""


class File:
    """A database file, as this process holds it."""

    def __init__(self, path: str, address: Address) -> None:
        self.path = path
        self.address = address
        self.in_memory = path.startswith(MEMORY)
        self.lock = threading.Lock()
        # `PRAGMA data_version` does not see the connection's own writes.
        self.wakes = 0
        self._open: list[sqlite3.Connection] = []
        self._inode = 0
        self._synced: bool | None = None
        weakref.finalize(self, _close, self._open).atexit = False

    def connection(self) -> sqlite3.Connection:
        # Writes to a file that was deleted would succeed, and be lost.
        if self._open and not self.in_memory and self._inode != _inode(self.path):
            self.close()
        if not self._open:
            if self.address.is_default:
                _make_private(os.path.dirname(self.path))
            # SQLite's own wait backs off until a busy neighbour starves it, so it is short and `transact` repeats it.
            name = MEMORY if self.in_memory else self.path
            connection = sqlite3.connect(name, timeout=0.004, isolation_level=None, check_same_thread=False)
            try:
                connection = hooks.apply("callq/connection", connection, self.address.url)
                connection.executescript(_PRAGMAS)
            except BaseException:
                connection.close()
                raise
            self._open.append(connection)
            self._inode, self._synced = _inode(self.path), None
        return self._open[0]

    def begin(self, mode: Mode) -> sqlite3.Connection:
        connection = self.connection()
        if mode != "read" and self._synced != (mode == "write"):
            connection.execute(f"PRAGMA synchronous={'FULL' if mode == 'write' else 'NORMAL'}")
            # A checkpoint syncs twice. After each 1,000 pages, as is usual, that stalls a busy worker's batches.
            connection.execute(f"PRAGMA wal_autocheckpoint={1000 if mode == 'write' else 5000}")
            self._synced = mode == "write"
        connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
        return connection

    def close(self) -> None:
        _close(self._open)


def _close(connections: list[sqlite3.Connection]) -> None:
    while connections:
        connections.pop().close()


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def _make_private(folder: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with suppress(FileExistsError), open(os.path.join(folder, ".gitignore"), "x") as ignore:
        ignore.write("*\n")


_files: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()
_files_lock = threading.Lock()
_forking: list[File] = []


def _before_fork() -> None:
    # A child that inherits an open connection loses its commits, silently, even on a new one.
    _files_lock.acquire()
    for file in list(_files.values()):
        file.lock.acquire()
        _forking.append(file)
        if not file.in_memory:
            file.close()


def _after_fork() -> None:
    while _forking:
        _forking.pop().lock.release()
    _files_lock.release()


class Sqlite(Database):
    WORDS: ClassVar = Database.WORDS | {
        "value": "?",
        "among": "IN (SELECT value FROM json_each(?))",
        # A write transaction holds the whole file.
        "lock": "",
        # The whole transaction is undone if a statement fails, so the statement needs no journal of its own.
        "update": "UPDATE OR FAIL",
        "skip_locked": "",
        "now": "CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
        # A column takes any type, and a body that someone edited by hand is likely to be text.
        "body": "CAST(body AS BLOB)",
        "serial": "INTEGER PRIMARY KEY",
    }

    def __init__(self, address: Address, file: File) -> None:
        super().__init__(address)
        self._file = file
        self._cursor: sqlite3.Cursor
        self._seen: object = None

    def _locked(self, work: Callable[[], T]) -> T:
        give_up = time.monotonic() + PATIENCE
        busy = f"{self.address} is locked by another writer. If this lasts, look for a stuck process that has it open."
        while self._file.lock.acquire(timeout=PATIENCE):
            try:
                return work()
            except (sqlite3.Error, OSError) as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise StoreError(
                        f"Cannot use {self.address}: {self.address.explain(error)}. "
                        "Check that it is a SQLite file that this user may write, on a local disk with free space."
                    ) from None
            finally:
                self._file.lock.release()
            if time.monotonic() > give_up:
                break
            time.sleep(0.001)
        raise StoreUnavailable(busy)

    def transact(self, mode: Mode, work: Callable[[], T]) -> T:
        def attempt(mode: Mode = mode, first: Sequence[str] = ()) -> T:
            with self._file.begin(mode) as connection:
                self._cursor = connection.cursor()
                for statement in first:
                    self._cursor.execute(statement)
                return work()

        def with_tables() -> T:
            try:
                return attempt()
            except sqlite3.OperationalError as error:
                if f"no such table: {self.prefix}_meta" not in str(error):
                    raise
            return attempt("write", self.definitions())

        return self._locked(with_tables)

    def execute(self, template: str, *values: object) -> Any:
        if "{among}" in template:
            values = tuple(json.encode(value).decode() if type(value) is list else value for value in values)
        return self._cursor.execute(self.sql(template), values)

    def many(self, template: str, rows: Sequence[Sequence[object]]) -> None:
        self._cursor.executemany(self.sql(template), rows)

    def is_in_transaction(self, connection: Any) -> bool:
        self.expect_driver(connection, "sqlite3")
        # `autocommit` came with Python 3.12, and is neither True nor False unless it was chosen.
        commits_at_once = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
        return connection.in_transaction or not commits_at_once

    def within(self, connection: Any, work: Callable[[], T]) -> T:
        # Nothing here uses callq's own connection, which would wait for the application's write lock.
        self._cursor = connection.cursor()
        self._cursor.row_factory = None
        if os.path.realpath(self.rows("PRAGMA database_list")[0][2]) != self._file.path:
            raise self.elsewhere()
        if not connection.in_transaction:
            self.execute("BEGIN IMMEDIATE")
        if not self.rows("SELECT 1 FROM sqlite_master WHERE name = ?", f"{self.prefix}_meta"):
            for statement in self.definitions():
                self._cursor.execute(statement)
        return self.in_savepoint(work)

    def wake(self) -> None:
        self._file.wakes += 1

    def wait(self, seconds: float) -> bool:
        def version() -> object:
            return self._file.wakes, self._file.connection().execute("PRAGMA data_version").fetchone()

        give_up = time.monotonic() + seconds
        while (current := self._locked(version)) == self._seen and time.monotonic() < give_up:
            time.sleep(POLL)
        changed, self._seen = current != self._seen, current
        return changed

    def close(self) -> None:
        """The connection is the whole process's, and goes with its last user."""


def _path(address: Address) -> str:
    if address.scheme == "sync":
        return f"{MEMORY}sync"
    address.check_query(())
    if address.hosts or len(address.path) < 2 or "\0" in address.path:
        raise address.error('must be "sqlite:///relative/path.db" or "sqlite:////absolute/path.db".')
    if address.path[1:].startswith(MEMORY):
        return address.path[1:]
    path = os.path.realpath(os.path.join(address.settings.root, address.path[1:]))
    if not address.is_default and not os.path.isdir(folder := os.path.dirname(path)):
        raise address.error(
            f"names a file in {folder}, and there is no such folder. "
            "Three slashes start a path at the project root, and four start an absolute one."
        )
    return path


def connector(address: Address) -> Callable[[], Broker]:
    path = _path(address)
    with _files_lock:
        file = _files.setdefault(path, File(path, address))
    return lambda: SqlStore(Sqlite(address, file))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
