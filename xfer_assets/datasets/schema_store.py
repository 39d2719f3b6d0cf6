"""The schema of a Parquet dataset: immutable versions `<asset>/_schema-<n>.json`, of which the highest is current."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from xfer_assets.codec.column_types import EMPTY_SCHEMA, ColumnType
from xfer_assets.codec.type_inference import FieldStatistics, merge_schema
from xfer_assets.datasets.manifest import FORMAT_VERSION, validate_format_version
from xfer_assets.errors import XferError
from xfer_assets.stores.objects import StoragePath

_FILE_NAME_PATTERN = re.compile(r"_schema-([1-9][0-9]*)\.json")
_MAX_ATTEMPTS = 100


@dataclass(frozen=True)
class SchemaStore:
    root: StoragePath

    def read_schema(self) -> ColumnType:
        return self._read_latest_version()[1]

    def merge_statistics(self, statistics: FieldStatistics) -> ColumnType:
        """Merge `statistics` into the current schema, and return the result. Safe under concurrent runs."""
        return self._update_schema(lambda schema: merge_schema(schema, statistics))

    def rewrite_versions(self, transform: Callable[[ColumnType], ColumnType]) -> None:
        """Apply the idempotent `transform` to the current schema, and delete each version that it would change."""
        self._update_schema(transform)
        for version in self._list_versions()[:-1]:
            if transform(schema := self._read_version(version)) != schema:
                self._get_path(version).delete_file()

    def _update_schema(self, transform: Callable[[ColumnType], ColumnType]) -> ColumnType:
        for _ in range(_MAX_ATTEMPTS):
            version, schema = self._read_latest_version()
            if (updated_schema := transform(schema)) == schema:
                return schema
            fields = {"format_version": FORMAT_VERSION, "schema": updated_schema.to_dict()}
            if self._get_path(version + 1).write_if_absent(orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)):
                return updated_schema
        raise XferError(
            f"Cannot create a schema version in {self.root}: {_MAX_ATTEMPTS} attempts conflicted with other runs",
            "Rerun the partition.",
        )

    def _get_path(self, version: int) -> StoragePath:
        return self.root / f"_schema-{version}.json"

    def _list_versions(self) -> list[int]:
        file_names = (file_info.location.name for file_info in self.root.list_directory("_schema-")[0])
        return sorted(int(match[1]) for file_name in file_names if (match := _FILE_NAME_PATTERN.fullmatch(file_name)))

    def _read_latest_version(self) -> tuple[int, ColumnType]:
        version = max(self._list_versions(), default=0)
        return version, self._read_version(version) if version else EMPTY_SCHEMA

    def _read_version(self, version: int) -> ColumnType:
        path = self._get_path(version)
        try:
            fields = orjson.loads(path.read())
            validate_format_version(fields["format_version"], path)
            return ColumnType.from_dict(fields["schema"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise XferError(
                f"The schema {path} is corrupt ({error!r})", "Restore the file, or delete it and rerun all partitions."
            ) from None
