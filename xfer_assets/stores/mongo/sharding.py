"""Detects whether a collection is sharded, and copies its shard key to another collection."""

from pymongo.errors import OperationFailure

from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import TRANSIENT_CODES, Namespace, translate_errors


def is_sharded(namespace: Namespace) -> bool:
    """Return whether the collection exists and is sharded. The `read` role suffices."""
    if not (namespace.is_mongos and namespace.find_collection_info()):
        return False
    with translate_errors(namespace):
        return bool(namespace.db.command("collStats", namespace.collection).get("sharded"))


@retry_transient_errors
def copy_shard_key(source: Namespace, target: Namespace) -> None:
    """If `source` is sharded, shard `target` on the same key."""
    if not is_sharded(source):
        return
    client, collection = source.db.client, target.get_collection()
    with translate_errors(source):
        try:
            sharding_config = client.config.collections.find_one({"_id": str(source)}) or {}
            shard_key = sharding_config["key"]
            options = {"unique": sharding_config.get("unique", False), "collation": {"locale": "simple"}}
            if not any(index["key"] == shard_key and "collation" not in index for index in collection.list_indexes()):
                target.create_indexes([{"key": shard_key, "name": "xfer_shard_key", **options}])
            client.admin.command("shardCollection", str(target), key=shard_key, **options)
        except OperationFailure as error:
            if error.code in TRANSIENT_CODES:
                raise
            raise XferError(
                f"Cannot shard {target} on the shard key of {source}: {(error.details or {}).get('errmsg')}",
                f"{source} was not modified. Use a user with the clusterManager role, or another collection name.",
            ) from None
