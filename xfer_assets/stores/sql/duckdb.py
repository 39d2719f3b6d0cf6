"""In-process DuckDB, which enforces a memory limit and spills to a temporary directory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xfer_assets.engine.progress import count_available_cpus
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.errors import XferError, import_extra
from xfer_assets.stores.sql import COLUMNS, KeyFile, Session, Warehouse

_MEGABYTES_PER_THREAD = 80
_PAGE_ROW_COUNT = 5000


@contextmanager
def open_session(warehouse: Warehouse) -> Iterator[Session]:
    duckdb = import_extra("duckdb", "search")
    memory_megabytes = warehouse.memory_megabytes
    with create_temporary_directory() as temporary_directory:
        config = {
            "memory_limit": f"{memory_megabytes}MB",
            "threads": max(1, min(count_available_cpus(), memory_megabytes // _MEGABYTES_PER_THREAD)),
            "temp_directory": str(temporary_directory / "spill"),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=config) as connection, ThreadPoolExecutor(1) as executor:
                connection.execute("SET enable_progress_bar = false")
                try:
                    yield _DuckDbSession(connection, temporary_directory, executor)
                finally:
                    connection.interrupt()  # after a SIGINT, `close` would wait for the running query
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise XferError(
                f"DuckDB cannot finish the comparison with `warehouse.memory_megabytes`={memory_megabytes}: "
                f"{str(error).splitlines()[0]}",
                "Increase warehouse.memory_megabytes, or set TMPDIR to a directory on a larger disk.",
            ) from None


class _DuckDbSession(Session):
    """Runs queries in a worker thread: in the main thread, DuckDB converts an interrupt to a generic error."""

    def __init__(self, connection: Any, temporary_directory: Path, executor: ThreadPoolExecutor) -> None:
        self._connection, self._temporary_directory, self._executor = connection, temporary_directory, executor

    def load_keys(self, table_name: str, key_file: KeyFile) -> None:
        """Create `table_name` as a view of an uncompressed copy of `key_file`.

        DuckDB reads the copy in parallel, without loading it into memory.
        """
        path = self._temporary_directory / table_name
        with path.open("wb") as file:
            file.writelines(key_file.chunks)
        self._connection.read_csv(
            str(path),
            columns=dict.fromkeys(COLUMNS, "VARCHAR"),
            auto_detect=False,
            header=False,
            delimiter="\t",
            quotechar="",
            escapechar="",
            buffer_size=2 << 20,
            max_line_size=1 << 17,
        ).create_view(table_name)

    def execute(self, statement: str) -> None:
        self._executor.submit(self._connection.execute, statement).result()

    def iter_pages(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        self.execute(query)
        while page := self._executor.submit(self._connection.fetchmany, _PAGE_ROW_COUNT).result():
            yield page
