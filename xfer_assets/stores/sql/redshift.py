"""The Redshift session, which loads key files directly from S3."""

from contextlib import AbstractContextManager

from xfer_assets.stores.objects.s3 import S3Path
from xfer_assets.stores.sql import KeyFile, Session, Warehouse, postgres


def _quote_literal(literal: str) -> str:
    """Quote `literal` for SQL. Redshift parses a backslash in a string as an escape."""
    return "'" + literal.replace("\\", "\\\\").replace("'", "''") + "'"


class RedshiftSession(postgres.PostgresSession):
    def copy_keys(self, table_name: str, key_file: KeyFile) -> None:
        iam_role = _quote_literal(self.warehouse.iam_role) if self.warehouse.iam_role else "default"
        assert isinstance(key_file.location, S3Path)  # the settings require an s3:// destination
        self.execute(
            f"COPY {table_name} FROM {_quote_literal(str(key_file.location))} IAM_ROLE {iam_role} "
            f"REGION {_quote_literal(key_file.location.get_region())} "
            r"DELIMITER '\t' GZIP COMPUPDATE OFF"
        )


def open_session(warehouse: Warehouse) -> AbstractContextManager[Session]:
    return postgres.open_session(warehouse, RedshiftSession)
