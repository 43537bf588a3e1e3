"""What the SQL store asks of a database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from callq.stores.contract import FORMAT
from callq.stores.sql import schema
from callq.stores.urls import Address

T = TypeVar("T")
# "work" is a worker's own write. Losing it to a power cut repeats a job but loses none, so it need not be synced.
Mode = Literal["read", "write", "work"]


class Database(ABC):
    """One connection. Statements use "?" for a value, "{among}" for a list of them, and braces for WORDS and tables."""

    WORDS: ClassVar[dict[str, str]]

    def __init__(self, address: Address) -> None:
        self.address = address
        self.prefix = schema.prefix(address.settings.namespace)
        self._names = {table: f"{self.prefix}_{table}" for table in schema.TABLES} | self.WORDS
        self._statements: dict[str, str] = {}

    def sql(self, template: str) -> str:
        if template not in self._statements:
            self._statements[template] = template.format_map(self._names).replace("?", self.WORDS["value"])
        return self._statements[template]

    def definitions(self) -> list[str]:
        """The statements that make the namespace's tables. Each is harmless if it has run before."""
        tables = [
            self.sql(f"CREATE TABLE IF NOT EXISTS {{{table}}} ({' '.join(columns.split())})")
            for table, columns in schema.TABLES.items()
        ]
        indexes = [
            self.sql(f"CREATE INDEX IF NOT EXISTS {self.prefix}_{name} ON {{{table}}} ({columns})")
            + (f" WHERE {optional} IS NOT NULL" if optional else "")
            for name, table, columns, optional in schema.INDEXES
        ]
        return [*tables, *indexes, self.sql(f"INSERT INTO {{meta}} VALUES (1, {FORMAT}, 0, 0) ON CONFLICT DO NOTHING")]

    @abstractmethod
    def transact(self, mode: Mode, work: Callable[[], T]) -> T:
        """Run `work` in one transaction, making the tables first if there are none. It raises StoreErrors."""

    @abstractmethod
    def execute(self, template: str, *values: object) -> Any:
        """Run a statement inside `transact`, and return its cursor."""

    @abstractmethod
    def many(self, template: str, rows: Sequence[Sequence[object]]) -> None: ...

    def rows(self, template: str, *values: object) -> Sequence[Any]:
        return self.execute(template, *values).fetchall()  # type: ignore[no-any-return]

    def column(self, template: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(template, *values)]

    def value(self, template: str, *values: object) -> Any:
        return next(iter(self.column(template, *values)), None)

    @abstractmethod
    def wake(self) -> None:
        """End other connections' waits, once this transaction commits."""

    @abstractmethod
    def wait(self, seconds: float) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...
