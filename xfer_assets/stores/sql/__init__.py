"""SQL engines that compare two key files, one module per engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from xfer_assets.stores.objects import StoragePath

COLUMNS = ("id", "fingerprint", "item_key")


class KeyFile(NamedTuple):
    """A gzip file of tab-separated keys: its location, and its decompressed lines in chunks."""

    location: StoragePath
    chunks: Iterable[bytes]


class Session(ABC):
    """A SQL session. Its tables are temporary: they are dropped when the session or its process ends."""

    @abstractmethod
    def load_keys(self, table_name: str, key_file: KeyFile) -> None:
        """Create `table_name` with `COLUMNS` from `key_file`."""

    @abstractmethod
    def execute(self, statement: str) -> None: ...

    @abstractmethod
    def iter_pages(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        """Yield the rows of `query` in pages, using constant memory."""

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        return [row for page in self.iter_pages(query) for row in page]


@dataclass(frozen=True)
class Warehouse:
    engine: str = "duckdb"
    url_env: str = "WAREHOUSE_URL"
    iam_role: str | None = None
    memory_megabytes: int = 160

    def open_session(self) -> AbstractContextManager[Session]:
        engine_module = import_module(f"{__name__}.{self.engine}")
        session: AbstractContextManager[Session] = engine_module.open_session(self)
        return session
