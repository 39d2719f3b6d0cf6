"""`--where`: the removal of matching documents from one export."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from xfer_assets.codec.column_types import ColumnType
from xfer_assets.codec.type_inference import FieldStatistics
from xfer_assets.datasets.replacement import ERASED_FIELDS_KEY, SOURCE_SETTINGS_KEY, is_digest, to_digest
from xfer_assets.engine.documents import is_path_within
from xfer_assets.engine.partitions import format_date_ranges
from xfer_assets.errors import format_count
from xfer_assets.formats.ndjson import NdjsonFormat
from xfer_assets.pipelines.mongo_export.erasure.base import Erasure
from xfer_assets.pipelines.mongo_export.erasure.conditions import Conditions
from xfer_assets.pipelines.mongo_export.erasure.files import RAW, FileKey
from xfer_assets.pipelines.mongo_export.erasure.matching import (
    ID_HASH_TYPE,
    IdHasher,
    ScanTask,
    ValueSelector,
    VersionSelector,
    hash_values,
)
from xfer_assets.pipelines.mongo_export.erasure.rows import RowTransform, remove_rows
from xfer_assets.pipelines.mongo_export.identity import is_id_preserved
from xfer_assets.pipelines.mongo_export.mask import QUERY_SETTINGS, get_stored_mask
from xfer_assets.pipelines.mongo_export.masked_metadata import record_omissions, remove_sensitive_metadata


@dataclass
class DocumentErasure(Erasure):
    """Removes the documents that match `conditions`.

    `ids_path` is a temporary file for the hashes of the matching `_id` values.
    """

    conditions: Conditions
    ids_path: Path
    _selector: ValueSelector = field(init=False)
    _id_hashers: dict[FileKey, IdHasher] = field(init=False)
    _matched_file_keys: list[FileKey] = field(init=False)
    _version_counts: dict[FileKey, int] = field(init=False)
    _hashed_paths: set[str] = field(init=False)
    _matched_hashes: set[tuple[str, bytes]] = field(init=False)
    _similar_file_keys: list[FileKey] = field(init=False)

    def scan_export(self) -> None:
        vars(self).pop("_remaining_fields", None)
        self.files.read_manifests()
        write_results = list(map(self.files.get_write_result, self.files.list_readable_keys()))
        self._hashed_paths = hashed_paths = {
            path
            for write_result in write_results
            for path, action in get_stored_mask(write_result).items()
            if action == "hash"
        }
        paths, has_row_identity = list(self.conditions.values_by_path), self._has_row_identity()
        id_paths = {path for path in hashed_paths if has_row_identity and is_path_within(path, "_id")}
        if hashed_paths.intersection(paths) or id_paths:
            self.validate_mask_key()
        self._selector, similar_selector = map(self._create_selector, (False, True))
        self._id_hashers = self._create_id_hashers(id_paths) if has_row_identity else {}

        scan_results = self.scan_sources(
            lambda file_key: ScanTask(
                self._selector, paths, hash_values, self._id_hashers.get(file_key), similar_selector
            )
        )
        self._matched_hashes = {entry for scan_result in scan_results.values() for entry in scan_result.value_hashes}
        self._similar_file_keys = [
            file_key for file_key, scan_result in scan_results.items() if scan_result.has_similar_match
        ]
        # An earlier erasure may have removed the only documents that had a path.
        self.found_paths.update(
            path for write_result in write_results for path in write_result.metadata.get(ERASED_FIELDS_KEY, ())
        )
        self._matched_file_keys = [file_key for file_key in self.source_file_keys if scan_results[file_key].match_count]
        id_hashes = [scan_result.id_hashes for scan_result in scan_results.values()]
        if self.ids_path.exists() and has_row_identity:  # a concurrent run may have copied a version of an erased match
            id_hashes.append(bytearray(self.ids_path.read_bytes()))
        unique_id_hashes = np.unique(np.frombuffer(b"".join(id_hashes), ID_HASH_TYPE))
        version_scan_results = {}
        if len(unique_id_hashes := unique_id_hashes[unique_id_hashes != b""]):
            self.ids_path.write_bytes(unique_id_hashes.tobytes())
            version_scan_results = self.scan_partitions(
                self.source_file_keys, lambda file_key: ScanTask(self._create_version_selector(file_key))
            )
        self._version_counts = {
            file_key: scan_result.match_count
            for file_key, scan_result in version_scan_results.items()
            if scan_result.match_count
        }
        self.match_counts = {
            file_key: scan_results[file_key].match_count + self._version_counts.get(file_key, 0)
            for file_key in (*self._matched_file_keys, *self._version_counts)
        }

    def iter_steps(self) -> Iterator[dict[FileKey, RowTransform]]:
        """Yield the removal of the other versions of each match, and then the removal of the matches.

        After an interruption, only the matching documents can supply the `_id` values of the other versions.
        """
        yield {
            file_key: partial(remove_rows, self._create_version_selector(file_key)) for file_key in self._version_counts
        }
        file_keys = {*self._matched_file_keys, *filter(self.is_metadata_outdated, self.source_file_keys)}
        yield dict.fromkeys(sorted(file_keys), partial(remove_rows, self._selector))

    def record_erasure(self, metadata: dict[str, Any]) -> None:
        paths = {*metadata.get(ERASED_FIELDS_KEY, ()), *self.conditions.values_by_path}
        metadata[ERASED_FIELDS_KEY] = sorted(path for path in paths if self.conditions.redact_values(path) == path)

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        settings = metadata.get(SOURCE_SETTINGS_KEY, {})
        for setting_name in QUERY_SETTINGS:
            if self.conditions.is_value_in_query(query := settings.get(setting_name)) and query:
                settings[setting_name] = to_digest(query)
        if "metadata" in metadata:
            omissions = remove_sensitive_metadata(metadata["metadata"], self.conditions.is_value_in_query, {})
            record_omissions(metadata, omissions)

    def update_schema(self, schema: ColumnType) -> ColumnType:
        """Return `schema` without the columns whose name contains an erased value, unless a remaining row has them."""
        columns = (schema, *dict(schema.iter_columns()).values())
        if not any(self.conditions.is_value_in_name(child.key) for column in columns for child in column.fields):
            return schema
        return self._remove_unused_columns(schema, self._remaining_fields)

    def has_matched_value(self, path: str, value: str) -> bool:
        if not self._matched_hashes:
            return False
        hashes = Conditions({path: [value]}).compute_value_hashes(path, path in self._hashed_paths)
        return any((path, digest) in self._matched_hashes for digest in hashes)

    def list_warnings(self) -> list[str]:
        warnings = []
        if partitions := {file_key.partition for file_key in self._similar_file_keys}:
            warnings.append(
                f"NOT matched: documents of {format_date_ranges(partitions)} whose value differs only in letter case, "
                "surrounding whitespace or Unicode normalization. To erase them, add a --where for each spelling"
            )
        if self.match_counts and not self._id_hashers:
            warnings.append(
                "`_id` does not identify the exported rows, so other versions of a match are not searched for"
            )
        if version_count := sum(
            match_count for file_key, match_count in self._version_counts.items() if file_key.stage == RAW
        ):
            warnings.append(f"the count includes {format_count(version_count, 'other version')} of a matching `_id`")
        if manifest_count := sum(map(self.is_metadata_outdated, self.files.list_readable_keys())):
            warnings.append(
                f"{format_count(manifest_count, 'manifest quotes', 'manifests quote')} the value in a query, validator "
                "or index. Remove it from FILE and the source too, or the next export records it again"
            )
        return warnings

    def list_failures(self) -> list[str]:
        return [*self.list_masked_path_failures(), *super().list_failures()]

    def list_masked_path_failures(self) -> list[str]:
        """Describe the paths of the conditions that a mask has removed from stored documents."""
        failures = []
        for path in self.conditions.values_by_path:
            partitions = {
                file_key.partition
                for file_key in self.source_file_keys
                for masked_path, action in get_stored_mask(self.files.get_write_result(file_key)).items()
                if path.startswith(f"{masked_path}.") or (path, "drop") == (masked_path, action)
            }
            if partitions:
                failures.append(
                    f"{self.target.name} {format_date_ranges(partitions)}: `mask` has dropped the field {path!r}, or "
                    "hashed its parent, so no document can be matched by it. Erase by another field, such as `_id`"
                )
        return failures

    @cached_property
    def _remaining_fields(self) -> FieldStatistics:
        return self.profile_sources()

    def _remove_unused_columns(self, column: ColumnType, statistics: FieldStatistics | None) -> ColumnType:
        statistics = statistics or FieldStatistics()
        fields = (
            replace(child, type=self._remove_unused_columns(child.type, statistics.fields.get(child.key.encode())))
            for child in column.fields
            if child.key.encode() in statistics.fields or not self.conditions.is_value_in_name(child.key)
        )
        item_type = column.item and self._remove_unused_columns(column.item, statistics.item)
        return replace(column, fields=tuple(fields), item=item_type)

    def _has_row_identity(self) -> bool:
        """Return whether rows with one `_id` in different partitions are known to be versions of one document."""
        stages: list[dict[str, Any]] = []
        all_settings = [self.target.source_settings or {}]
        for file_key in self.files.partitions:
            metadata = self.files.get_write_result(file_key).metadata
            all_settings.append(metadata.get(SOURCE_SETTINGS_KEY, {}))
            if (collection_metadata := metadata.get("metadata")) and collection_metadata["type"] != "collection":
                # The manifest of a masked export omits the pipeline of a view.
                if not (collection_metadata["type"] == "view" and collection_metadata["options"].get("pipeline")):
                    return False
                stages += collection_metadata["options"]["pipeline"]
        for settings in all_settings:
            projection, pipeline = settings.get("projection") or {}, settings.get("pipeline") or []
            if not (is_digest(projection) or is_digest(pipeline)):
                stages += [{"$project": projection}, *pipeline]
            elif not self.target.source_settings:
                return False
        return is_id_preserved(stages)

    def _create_id_hashers(self, hashed_id_paths: set[str]) -> dict[FileKey, IdHasher]:
        file_keys = self.files.list_readable_keys()
        is_plain_json = any(
            self.files.partitions[file_key].manifest.format == NdjsonFormat("plain")
            or self.files.get_write_result(file_key).metadata.get("column_types", {}).get("_id") == "text"
            for file_key in file_keys
        )
        return {
            file_key: IdHasher(
                dict.fromkeys(hashed_id_paths - get_stored_mask(self.files.get_write_result(file_key)).keys(), "hash"),
                is_plain_json,
            )
            for file_key in file_keys
        }

    def _create_selector(self, should_normalize: bool) -> ValueSelector:
        hashes_by_path = {
            path: self.conditions.compute_value_hashes(path, path in self._hashed_paths, should_normalize)
            for path in self.conditions.values_by_path
        }
        return ValueSelector(hashes_by_path, should_normalize)

    def _create_version_selector(self, file_key: FileKey) -> VersionSelector:
        return VersionSelector(self._selector, self._id_hashers[file_key], self.ids_path)
