"""Shared helpers of the DatastoreImport tests."""

import zlib
from datetime import UTC, datetime

from xfer_assets.demo.sample_backups import (
    Key,
    RawValue,
    encode_entity,
    encode_export_metadata,
    encode_field,
    encode_log,
    to_epoch_microseconds,
)

PARTITION_KEY = "2024-03-01"
NOON_UTC = datetime(2024, 3, 1, 12, tzinfo=UTC)


def build_entities(kind, entity_count=2, **properties):
    return [encode_entity(Key((kind, index + 1)), properties) for index in range(entity_count)]


def build_compressed_value(content):
    return RawValue(14, encode_field(3, zlib.compress(content)), "ZLIB")


def build_legacy_backup(entities_by_kind, start_time, shard_count=2):
    """Return the files of a Datastore Admin backup of `entities_by_kind`. Multiple backups can share a directory."""
    files = {}
    job_id, kind_metadata_files = to_epoch_microseconds(start_time), {}
    key_path = ("_AE_Backup_Information", job_id)
    backup_info = {"name": "backup", "kinds": list(entities_by_kind), "start_time": start_time}
    records = [b"1", encode_entity(Key(key_path), backup_info)]
    for kind, entities in entities_by_kind.items():
        directory = f"datastore_backup_backup_{start_time:%Y_%m_%d}_{kind}/{job_id}"
        shard_files = {
            f"{directory}/output-{index}": encode_log(entities[index::shard_count]) for index in range(shard_count)
        }
        files |= shard_files
        shard_paths = [f"/gs/bucket/backups/{path}" for path in shard_files]
        kind_metadata_files[f"ah{job_id}.{kind}.backup_info"] = encode_export_metadata(start_time, kind, shard_paths)
        kind_key = Key((*key_path, "_AE_Backup_Information_Kind_Files", kind))
        records.append(encode_entity(kind_key, {"files": shard_paths}))
    return files | {f"ah{job_id}.backup_info": encode_log(records, is_padded=False)} | kind_metadata_files
