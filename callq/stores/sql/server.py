"""What PostgreSQL and MySQL share: a connection that may drop, and tables that are made on first use."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal, TypeVar

from callq import hooks
from callq.errors import LoginRefused, StoreError, StoreUnavailable
from callq.stores.sql.database import Database, Mode, NoTables
from callq.stores.urls import Address

T = TypeVar("T")
Trouble = Literal["no tables", "passing", "log-in", "other"]


class Server(Database):
    # The driver's base error, and what starts a transaction.
    ERROR: ClassVar[type[Exception]]
    BEGIN: ClassVar[str]

    def __init__(self, address: Address, connect: Callable[[], Any]) -> None:
        super().__init__(address)
        self._connect = connect
        self._connection: Any = None
        self._cursor: Any = None
        self._created: int | None = None

    @abstractmethod
    def prepare(self, connection: Any) -> Any:
        """Set a new connection up, and return its cursor."""

    @abstractmethod
    def classify(self, error: Exception) -> Trouble: ...

    @abstractmethod
    def make_tables(self) -> None: ...

    def guarded(self, work: Callable[[], T]) -> T:
        """Run `work` on the connection, making that first if need be, and turn the driver's errors into callq's."""
        self._committing = False
        try:
            if self._connection is None:
                self._connection = hooks.apply("callq/connection", self._connect(), self.address.url)
                self._cursor = self.prepare(self._connection)
            return work()
        except (self.ERROR, OSError) as error:
            self.close()
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> StoreError:
        trouble, address = "passing" if isinstance(error, OSError) else self.classify(error), self.address
        cause = address.explain(error)
        if trouble == "no tables":
            return NoTables(cause)
        if trouble == "passing":
            advice = "Check that the server is up and the URL is right."
            return StoreUnavailable(f"Cannot reach {address}: {cause}. {advice}", maybe_stored=self._committing)
        if trouble == "log-in":
            return LoginRefused(f"{address} refused the log-in: {cause}. Check the user, password and database.")
        return StoreError(f"{address} refused the call: {cause}.")

    def transact(self, mode: Mode, work: Callable[[], T]) -> T:
        def attempt() -> T:
            self._cursor.execute(self.BEGIN)
            try:
                result = work()
            except Exception as error:
                # After the driver's own errors the connection is dropped instead, which cannot hang.
                if not isinstance(error, self.ERROR | OSError):
                    self._cursor.execute("ROLLBACK")
                raise
            self._committing = mode != "read"
            self._cursor.execute("COMMIT")
            return result

        with suppress(NoTables):
            return self.guarded(attempt)
        try:
            self.guarded(self.make_tables)
        except StoreError as error:
            advice = "If this user may not make callq's tables, have someone run the output of: callq migrate --sql"
            raise error if isinstance(error, StoreUnavailable) else StoreError(f"{error} {advice}") from None
        return self.guarded(attempt)

    def execute(self, template: str, *values: object) -> Any:
        self._cursor.execute(self.sql(template), values)
        return self._cursor

    def many(self, template: str, rows: Sequence[Sequence[object]]) -> None:
        if len(rows) == 1:
            self.execute(template, *rows[0])
        elif rows:
            self._cursor.executemany(self.sql(template), rows)

    def within(self, connection: Any, work: Callable[[], T]) -> T:
        # The moment that the tables were made tells this database from any other that has some.
        created = "SELECT MAX(created) FROM {meta}"
        if self._created is None:
            self._created = self.transact("read", lambda: self.meta() and self.value(created))

        def checked() -> T:
            try:
                same = self.value(created) == self._created
            except Exception as error:
                if self.prefix not in str(error):
                    raise
                same = False
            if not same:
                self._created = None
                raise self.elsewhere()
            return work()

        own, self._cursor = self._cursor, self.borrow(connection)
        try:
            return self.in_savepoint(checked)
        finally:
            self._cursor.close()
            self._cursor = own

    @abstractmethod
    def borrow(self, connection: Any) -> Any:
        """A cursor of the application's connection, that gives tuples."""

    def close(self) -> None:
        if self._connection is not None:
            with suppress(self.ERROR, OSError):
                self._connection.close()
        self._connection = self._cursor = None
