"""The collections that xfer-assets has created: their manifests, lookup and deletion."""

import hashlib
from dataclasses import replace
from typing import Any

import orjson
from pymongo.collection import Collection

from xfer_assets.datasets.manifest import (
    parse_write_result,
    translate_manifest_errors,
    validate_format_version,
)
from xfer_assets.engine.documents import Document
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import CorruptPartitionError, format_count
from xfer_assets.stores.mongo.connection import Namespace, translate_errors

MANIFEST_COLLECTION = "_xfer_manifests"
_READER_WINDOW_KEY = "reader_window_days"


def get_manifest_collection(target: Namespace) -> Collection[Document]:
    return target.pin_to_primary().db[MANIFEST_COLLECTION]


def get_collection_uuid(namespace: Namespace) -> Any:
    collection_info = namespace.find_collection_info()
    return collection_info and collection_info["info"].get("uuid", "a view")


def get_staging_prefix(target: Namespace) -> str:
    return f"_xfer_staging.{hashlib.sha256(target.collection.encode()).hexdigest()[:16]}."


def _list_staging_collections(target: Namespace) -> list[Document]:
    collections = target.db.list_collections(filter={"name": {"$regex": f"^{get_staging_prefix(target)}"}})
    return list(map(dict, collections))


def drop_staging_collections(target: Namespace) -> None:
    for collection_info in _list_staging_collections(target):
        target.db.drop_collection(collection_info["name"])


def delete_orphaned_manifests(target: Namespace) -> None:
    """Delete the manifests of `target` whose collections no longer exist, from any run.

    Staging collections are listed before `target`, so a concurrently renamed collection is in one of the listings.
    """
    manifest_collection = get_manifest_collection(target)
    manifest_uuids = manifest_collection.distinct("_id", {"name": target.collection})
    existing_uuids = [
        *(collection_info["info"].get("uuid") for collection_info in _list_staging_collections(target)),
        get_collection_uuid(target),
    ]
    manifest_collection.delete_many({"_id": {"$in": manifest_uuids, "$nin": existing_uuids}})


@retry_transient_errors
def find_write_result(target: Namespace) -> WriteResult | None:
    """Return the `WriteResult` of `target`, or None if it is missing or unmanaged."""
    with translate_errors(target):
        uuid = get_collection_uuid(target)
        manifest = uuid and (
            get_manifest_collection(target).find_one({"_id": uuid, "name": target.collection})
            or _find_moved_manifest(target)
        )
    if not manifest:
        return None
    validate_format_version(manifest.get("format_version"), f"The manifest of {target}")
    return _parse_write_result(manifest)


@retry_transient_errors
def find_verified_write_result(target: Namespace) -> WriteResult | None:
    """Return `find_write_result(target)`, or raise `CorruptPartitionError` if the document count differs."""
    collection = target.pin_to_primary().get_collection()
    with translate_errors(target):
        while (write_result := find_write_result(target)) and (
            collection.estimated_document_count() != write_result.row_count
        ):
            document_count = collection.count_documents({})  # the estimate is wrong after an unclean shutdown
            if document_count == write_result.row_count:
                break
            if find_write_result(target) == write_result:  # else a concurrent run has replaced the collection
                raise CorruptPartitionError(
                    f"{target} has {format_count(document_count, 'document')}, "
                    f"and its manifest records {write_result.row_count:,}",
                    "Rematerialize the partition.",
                )
    return write_result


@retry_transient_errors
def list_managed_names(namespace: Namespace, name_pattern: str) -> list[str]:
    """Return the collection names in the manifests of the database of `namespace` that match `name_pattern`."""
    with translate_errors(namespace):
        return get_manifest_collection(namespace).distinct("name", {"name": {"$regex": name_pattern}})


@retry_transient_errors
def drop_managed_collection(target: Namespace) -> bool:
    """Drop `target` if it matches its manifest, then delete the manifest. Return whether `target` was dropped."""
    is_managed = bool(find_verified_write_result(target))
    with translate_errors(target):
        drop_staging_collections(target)
        if is_managed:
            target.get_collection().drop()
        delete_orphaned_manifests(target)
    return is_managed


@retry_transient_errors
def record_reader_window(target: Namespace, window_days: int) -> None:
    with translate_errors(target):
        update = {"$max": {_READER_WINDOW_KEY: window_days}}
        get_manifest_collection(target).update_many({"name": target.collection}, update)


@retry_transient_errors
def find_reader_window(namespace: Namespace, name_pattern: str) -> int:
    """Return the largest window that `record_reader_window` has stored for a name that matches `name_pattern`."""
    with translate_errors(namespace):
        query = {"name": {"$regex": name_pattern}}
        return max(get_manifest_collection(namespace).distinct(_READER_WINDOW_KEY, query), default=1)


def _parse_write_result(manifest: Document) -> WriteResult:
    manifest_label = f"of {manifest['name']} in {MANIFEST_COLLECTION}"
    with translate_manifest_errors(manifest_label, "Restore it, or drop the collection that it describes and rerun."):
        return parse_write_result(orjson.loads(manifest["receipt"]), manifest_label)


def get_manifest_collection_uuid(target: Namespace) -> Any:
    return get_collection_uuid(replace(target, collection=MANIFEST_COLLECTION))


def _find_moved_manifest(target: Namespace) -> Document | None:
    """Return the manifest of `target` if `movePrimary` has assigned new UUIDs to its database's collections."""
    if not target.is_mongos:
        return None
    query = {"name": target.collection, "manifest_collection_uuid": {"$ne": get_manifest_collection_uuid(target)}}
    if not (manifests := list(get_manifest_collection(target).find(query))):
        return None
    document_count = target.pin_to_primary().get_collection().count_documents({})
    manifests = [manifest for manifest in manifests if _parse_write_result(manifest).row_count == document_count]
    # If a staging collection exists, the newest manifest belongs to a run that was killed before its rename.
    select_manifest = min if _list_staging_collections(target) else max
    return select_manifest(manifests, key=lambda manifest: _parse_write_result(manifest).finished_at, default=None)
