"""`--masked-fields`: applies the current `mask` to the stored partitions of one export."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xfer_assets.codec.column_types import NULL, TEXT, ColumnType
from xfer_assets.codec.masking import Mask
from xfer_assets.datasets.replacement import ID_CHECKSUM_KEY, SOURCE_SETTINGS_KEY, get_stored_settings
from xfer_assets.engine.documents import is_path_within
from xfer_assets.engine.partitions import format_date_ranges
from xfer_assets.pipelines.mongo_export.erasure.base import Erasure
from xfer_assets.pipelines.mongo_export.erasure.files import CHANGES, FileKey
from xfer_assets.pipelines.mongo_export.erasure.matching import PathSelector, ScanTask
from xfer_assets.pipelines.mongo_export.erasure.rows import RowTransform, mask_rows
from xfer_assets.pipelines.mongo_export.mask import add_mask_settings, get_stored_mask
from xfer_assets.pipelines.mongo_export.masked_metadata import record_omissions, remove_masked_metadata


@dataclass
class MaskErasure(Erasure):
    def scan_export(self) -> None:
        self.files.read_manifests()
        if "hash" in self.target.mask.values():
            self.validate_mask_key()
        scan_results = self.scan_sources(self._create_scan_task)
        for file_key in self.source_file_keys:
            if (
                file_key.stage == CHANGES
                and SOURCE_SETTINGS_KEY not in self.files.get_write_result(file_key).metadata
                and not self.is_rebuild_pending(file_key)
            ):
                self.files.errors[file_key] = "its manifest records no `mask`, so a value could be hashed twice"
        readable_keys = self.files.list_readable_keys()
        self.match_counts = {
            file_key: scan_results[file_key].match_count if file_key in scan_results else 0
            for file_key in readable_keys
            if self._get_pending_mask(file_key)
        }
        # The export that recorded a path has validated it against the source.
        self.found_paths.update(
            path
            for file_key in readable_keys
            for path in self.target.mask.keys() - self._get_pending_mask(file_key).keys()
        )

    def iter_steps(self) -> Iterator[dict[FileKey, RowTransform]]:
        file_keys = (file_key for file_key in self.source_file_keys if file_key in self.match_counts)
        yield {file_key: partial(mask_rows, self._get_pending_mask(file_key)) for file_key in file_keys}

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        settings = get_stored_settings(metadata)
        stored_mask = settings.get("mask", {})
        if not (pending_mask := _subtract_mask(self.target.mask, stored_mask)):
            return
        metadata[SOURCE_SETTINGS_KEY] = add_mask_settings(settings, _combine_masks(stored_mask, pending_mask))
        if "metadata" in metadata:
            record_omissions(metadata, remove_masked_metadata(metadata["metadata"], pending_mask))
        if any(is_path_within(path, "_id") for path in pending_mask):
            metadata.pop(ID_CHECKSUM_KEY, None)  # the checksum is unkeyed, so it allows a brute-force search for `_id`

    def update_schema(self, schema: ColumnType) -> ColumnType:
        return _mask_column(schema, self.target.mask)

    def list_warnings(self) -> list[str]:
        mask, partitions = self.target.mask, set()
        for file_key in self.source_file_keys:
            if (
                _combine_masks(get_stored_mask(self.files.get_write_result(file_key)), self._get_pending_mask(file_key))
                != mask
            ):
                partitions.add(file_key.partition)
        warning = f"{format_date_ranges(partitions)} will remain outdated: an earlier `mask` cannot be undone"
        return [warning] if partitions and self.target.source_settings else []

    def _get_pending_mask(self, file_key: FileKey) -> Mask:
        return _subtract_mask(self.target.mask, get_stored_mask(self.files.get_write_result(file_key)))

    def _create_scan_task(self, file_key: FileKey) -> ScanTask | None:
        paths = list(self._get_pending_mask(file_key))
        return ScanTask(PathSelector(paths), paths) if paths else None


def _subtract_mask(mask: Mask, stored_mask: Mask) -> Mask:
    """Return the entries of `mask` that would still change a document that `stored_mask` has been applied to."""
    return {
        path: action
        for path, action in mask.items()
        if (action, stored_mask.get(path)) == ("drop", "hash")
        or not any(is_path_within(path, parent_path) for parent_path in stored_mask)
    }


def _combine_masks(stored_mask: Mask, pending_mask: Mask) -> Mask:
    """Return the mask that is equivalent to `stored_mask` followed by `pending_mask`.

    Dropping a field supersedes the entries within that field.
    """
    dropped_paths = [path for path, action in pending_mask.items() if action == "drop"]
    remaining_mask = {
        path: action
        for path, action in stored_mask.items()
        if not any(is_path_within(path, parent_path) for parent_path in dropped_paths)
    }
    return {**remaining_mask, **pending_mask}


def _mask_column(column: ColumnType, mask: Mask, path: str = "") -> ColumnType:
    """Return `column`, which is at `path`, without the dropped fields, and with strings for the hashed ones."""
    if column.item:
        return replace(column, item=_mask_column(column.item, mask, path))
    if path in mask:
        return column if column.type_name in (NULL, TEXT) else ColumnType("string")
    children = ((child, f"{path}.{child.key}" if path else child.key) for child in column.fields)
    fields = (
        replace(child, type=_mask_column(child.type, mask, child_path))
        for child, child_path in children
        if mask.get(child_path) != "drop"
    )
    return replace(column, fields=tuple(fields))
