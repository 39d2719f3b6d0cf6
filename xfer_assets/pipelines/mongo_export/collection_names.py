"""The collections of a database, and their names in asset keys and storage paths."""

import hashlib
import re

from xfer_assets.engine.documents import Document
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import NotFoundError, suggest_names
from xfer_assets.stores.mongo.connection import get_client, translate_errors

_MAX_NAME_LENGTH = 100
# Readers of a data lake ignore a name that starts with an underscore.
MEMBER_NAME_PATTERN = re.compile(rf"[A-Za-z0-9][A-Za-z0-9_]{{0,{_MAX_NAME_LENGTH - 1}}}")


def to_identifier(name: str) -> str:
    """Return `name` with an underscore for each sequence of characters other than ASCII letters and digits."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[: _MAX_NAME_LENGTH - 10]


def to_hashed_name(collection: str) -> str:
    digest = hashlib.sha256(collection.encode(errors="surrogatepass")).hexdigest()
    return f"{to_identifier(collection) or 'collection'}_{digest[:8]}"


def to_member_name(collection: str) -> str:
    """Return the default name of `collection`. It depends on no other collection, so stored paths never change."""
    return collection if MEMBER_NAME_PATTERN.fullmatch(collection) else to_hashed_name(collection)


@retry_transient_errors
def list_collection_types(uri_env: str, database: str) -> dict[str, str]:
    """Return the type (collection, timeseries or view) of each non-system collection of `database`, sorted by name."""
    with translate_errors(f"the database {database!r}"):
        client = get_client(uri_env)
        collection_infos: list[Document] = [
            *map(dict, client[database].list_collections(nameOnly=True, authorizedCollections=True))
        ]
        collection_types = {
            collection_info["name"]: collection_info["type"]
            for collection_info in collection_infos
            if not collection_info["name"].startswith("system.")
        }
        if not collection_types:
            hint = suggest_names(database, set(client.list_database_names()) - {database})
            raise NotFoundError(f"The database {database!r} has no collection that this user can read", hint)
    return dict(sorted(collection_types.items()))
