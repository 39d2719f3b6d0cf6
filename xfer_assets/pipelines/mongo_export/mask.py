"""The `mask` of an export: its validation against the source and the dataset, and its record in a manifest."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

from xfer_assets.codec.masking import MASK_KEY_ENV, Mask, read_mask_key
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.replacement import SOURCE_SETTINGS_KEY, compute_digest, is_digest, to_digest
from xfer_assets.datasets.stored_partition import resolve_partition
from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, XferError, format_run_option
from xfer_assets.stores.mongo.connection import translate_errors
from xfer_assets.stores.mongo.query import suggest_field_names
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.mongo.stable_scan import has_search_operator

QUERY_SETTINGS = ("filter", "projection", "pipeline")
_KEY_SETTING = "mask_key"


def get_stored_mask(write_result: WriteResult) -> Mask:
    return dict(write_result.metadata.get(SOURCE_SETTINGS_KEY, {}).get("mask", {}))


def add_mask_settings(settings: Mapping[str, Any], mask: Mask) -> dict[str, Any]:
    """Return the source `settings` with `mask` and the digest of the mask key added.

    If `mask` is not empty, each query that can contain literals is replaced by its digest.
    """
    masked_settings = {**settings, "mask": dict(mask)}
    for setting_name in QUERY_SETTINGS if mask else ():
        if not (query := settings.get(setting_name)) or is_digest(query):
            continue
        if not (
            setting_name == "projection" and all(projection_value in (0, 1) for projection_value in query.values())
        ):
            masked_settings[setting_name] = to_digest(query)
    if "hash" not in mask.values():
        masked_settings.pop(_KEY_SETTING, None)
    elif _KEY_SETTING not in settings:
        with suppress(XferError):  # a partition's state can be computed without the key
            masked_settings[_KEY_SETTING] = compute_digest(read_mask_key())
    return masked_settings


def has_other_mask_key(write_result: WriteResult, mask_key: bytes) -> bool:
    """Return whether the partition of `write_result` was hashed with a mask key other than `mask_key`."""
    return write_result.metadata.get(SOURCE_SETTINGS_KEY, {}).get(_KEY_SETTING) not in (None, compute_digest(mask_key))


def validate_mask_key(mask: Mask, dataset: Dataset, replaced_partitions: Collection[DailyPartition]) -> None:
    """Raise if `mask` hashes a field, and the mask key is unset or differs from that of a partition of `dataset`.

    The keys of `replaced_partitions` are not compared.
    """
    if "hash" not in mask.values():
        return
    mask_key, files_by_partition_key = read_mask_key(), dataset.list_files_by_partition()

    def has_other_key(partition: DailyPartition) -> bool:
        with suppress(CorruptPartitionError):
            if stored_partition := resolve_partition(files_by_partition_key[partition.key], partition):
                return has_other_mask_key(stored_partition.manifest.write_result, mask_key)
        return False

    partition_keys = files_by_partition_key.keys() - {partition.key for partition in replaced_partitions}
    partitions = list(map(DailyPartition.from_key, partition_keys))
    if conflicting_partitions := list(compress(partitions, map_concurrently(has_other_key, partitions))):
        raise XferError(
            f"{MASK_KEY_ENV} is not the key that hashed {format_date_ranges(conflicting_partitions)} "
            f"of {dataset.root}, so new hashes would not match the stored hashes",
            "Set the earlier key. To change the key, export to another `destination`, "
            f"or rerun all stored partitions in one run and {format_run_option('allow_shrink')}.",
        )


@retry_transient_errors
def validate_mask_paths(reader: CollectionReader, partition: DailyPartition) -> None:
    """Raise if a path of `reader.mask` is in no document that `reader.projection` and `reader.pipeline` produce."""
    if not reader.mask:
        return
    time_field = reader.collection_info["options"].get("timeseries", {}).get("timeField")
    if time_field in reader.mask:
        raise XferError(
            f"`mask` contains {time_field!r}, the time field of {reader.namespace}, which identifies its documents",
            f"Remove {time_field!r} from `mask`.",
        )
    # Query the most selective pipeline first. A path is valid even if only unexported documents have it.
    stages = [stage for stage in reader.pipeline if "$match" not in stage or has_search_operator(stage)]
    candidate_pipelines = [
        reader.build_stages(reader.build_filter(partition)),
        reader.build_stages(reader.filter),
        replace(reader, pipeline=stages).build_stages(reader.filter if has_search_operator(reader.filter) else {}),
    ]

    def has_document(source_stages: list[Document], match: Document) -> bool:
        return bool(reader.aggregate_value([*source_stages, {"$match": match}, {"$limit": 1}, {"$count": "value"}]))

    for path in reader.mask:
        match = {path: {"$exists": True}}
        if any(has_document(pipeline, match) for pipeline in candidate_pipelines) or not has_document(
            candidate_pipelines[-1], {}
        ):
            continue
        with translate_errors(reader.namespace):
            suggestion = suggest_field_names(reader.namespace.get_collection(), path)
        qualifier = " after `projection` and `pipeline`" if reader.projection or reader.pipeline else ""
        raise XferError(
            f"`mask` contains the field {path!r}, which no document of {reader.namespace} has{qualifier}",
            f"{suggestion} Correct or remove it.".lstrip(),
        )
