"""The PostgreSQL session, which is also the base class of the Redshift session."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from xfer_assets.errors import TransientError, XferError, get_required_env, import_extra
from xfer_assets.stores.sql import COLUMNS, KeyFile, Session, Warehouse

_EXAMPLE_URL = "postgresql://user:password@warehouse.example.com:5432/database"
# A comparison query may send no data for an hour, so TCP keepalives are used instead of a read timeout.
_TIMEOUT_OPTIONS = {"connect_timeout": 10, "keepalives_idle": 30, "keepalives_interval": 10}
_PAGE_ROW_COUNT = 1000  # the maximum FETCH size of a single-node Redshift cluster
_TRANSIENT_SQLSTATE_PREFIXES = ("08", "40", "57P")  # connection failure, rollback, restart


class PostgresSession(Session):
    def __init__(self, cursor: Any, warehouse: Warehouse) -> None:
        self.cursor, self.warehouse = cursor, warehouse

    def load_keys(self, table_name: str, key_file: KeyFile) -> None:
        column_definitions = ", ".join(f"{column_name} VARCHAR(16384)" for column_name in COLUMNS)
        self.execute(f"CREATE TEMP TABLE {table_name} ({column_definitions})")
        self.copy_keys(table_name, key_file)
        self.execute(f"ANALYZE {table_name}")

    def copy_keys(self, table_name: str, key_file: KeyFile) -> None:
        # CSV with a quote character that never occurs: the text format would parse backslashes as escapes.
        options = r"FORMAT csv, DELIMITER E'\t', QUOTE E'\x01'"
        with self.cursor.copy(f"COPY {table_name} FROM STDIN ({options})") as copy:
            for chunk in key_file.chunks:
                copy.write(chunk)

    def execute(self, statement: str) -> None:
        self.cursor.execute(statement)

    def iter_pages(self, query: str) -> Iterator[list[tuple[Any, ...]]]:
        self.execute(f"DECLARE result_cursor CURSOR FOR {query}")
        while page := self.cursor.execute(f"FETCH FORWARD {_PAGE_ROW_COUNT} FROM result_cursor").fetchall():
            yield page
        self.execute("CLOSE result_cursor")


@contextmanager
def open_session(warehouse: Warehouse, session_class: type[PostgresSession] = PostgresSession) -> Iterator[Session]:
    """Yield a session in one transaction that is never committed, so nothing persists in the database."""
    psycopg = import_extra("psycopg", "search")
    url_env = warehouse.url_env
    try:
        connection = psycopg.connect(
            get_required_env(url_env, _EXAMPLE_URL),
            client_encoding="utf8",
            cursor_factory=psycopg.ClientCursor,
            prepare_threshold=None,
            **_TIMEOUT_OPTIONS,
        )
    except psycopg.ProgrammingError:  # its message may contain part of the password
        raise XferError(f"{url_env} is not a PostgreSQL URL", f"Set {url_env} to a postgresql:// URL.") from None
    except psycopg.Error as error:
        message = str(error).splitlines()[0]
        raise XferError(f"Cannot connect to the warehouse in {url_env}: {message}", f"Check {url_env}.") from None
    with closing(connection):
        try:
            yield session_class(connection.cursor(), warehouse)
        except psycopg.Error as error:
            is_transient = connection.broken or (error.sqlstate or "").startswith(_TRANSIENT_SQLSTATE_PREFIXES)
            raise (TransientError if is_transient else XferError)(
                f"A statement failed on the warehouse in {url_env}: {' '.join(str(error).split())}",
                "Check the warehouse's free disk space, and that the user has permission to create temporary tables.",
            ) from None
