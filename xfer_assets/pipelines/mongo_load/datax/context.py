"""The shared state of one translation: the base directory, the time zone and the data sources."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from xfer_assets.pipelines.mongo_load.datax.document import Node

# Accepted but never used to connect: the environment supplies server addresses and credentials.
_ACCOUNT_KEYS = "address userName userPassword password authDb"
_NAMESPACE_KEYS = "dbName database collectionName collection"
CONNECTION_KEYS = f"{_ACCOUNT_KEYS} {_NAMESPACE_KEYS} datasource connection envType"


@dataclass(frozen=True)
class TranslationContext:
    base_directory: Path
    timezone: str | None
    datasources: Mapping[str, Mapping[str, Any]]

    def get_required_timezone(self, date_node: Node) -> str:
        """Return the configured time zone for `date_node`, a date without an offset. Raise if none is configured."""
        if self.timezone is None:
            raise date_node.build_error(
                "is a date with no time zone, which DataX would interpret as GMT+8",
                "Set the time zone with --timezone or `timezone`: Etc/GMT-8 is GMT+8.",
            )
        return self.timezone

    def resolve_collection(self, parameters: Node, uri_env: str = "MONGO_URI") -> dict[str, str]:
        """Return the settings that identify the collection in a reader's or writer's `parameters`."""
        connection = _get_connection_node(parameters)
        settings = {"collection": connection["collectionName collection"].get_static_name(), "uri_env": uri_env}
        if datasource_name := parameters["datasource"].get_text(is_strict=True):
            settings["uri_env"] = "MONGO_URI_" + re.sub(r"\W", "_", datasource_name).upper()
        if datasource_name in self.datasources:
            return settings | dict(self.datasources[datasource_name])
        if database := connection["dbName database"]:
            return settings | {"database": database.get_static_name()}
        if not (uri_database := _get_database_from_uri_env(settings["uri_env"])):
            raise parameters.build_error(
                "specifies no database",
                f"Set {settings['uri_env']} to a URI that includes the database, as in mongodb://host/crm, "
                "or set it in `datasources` or `destination`.",
            )
        return settings | {"database": uri_database}


def has_different_servers(reader: Node, writer: Node) -> bool:
    """Return whether `reader` lists server addresses and shares none with `writer`."""
    reader_addresses, writer_addresses = (
        {str(address.value) for address in _get_connection_node(parameters)["address"].get_items()}
        for parameters in (reader, writer)
    )
    return bool(reader_addresses) and reader_addresses.isdisjoint(writer_addresses)


def _get_connection_node(parameters: Node) -> Node:
    """Return the node with the address, database and collection, which Addax nests in `connection`."""
    connections = parameters["connection"].get_items()
    if len(connections) > 1:
        raise parameters["connection"].build_error(
            f"has {len(connections)} entries, expected 1", "Create a separate job for each entry."
        )
    return connections[0].reject_unknown_keys(f"{_ACCOUNT_KEYS} {_NAMESPACE_KEYS}") if connections else parameters


def _get_database_from_uri_env(uri_env: str) -> str | None:
    """Return the database of the URI in `uri_env`, or None. `admin` is ignored: it is for authentication."""
    uri = os.environ.get(uri_env, "").strip()
    match = re.fullmatch(r"mongodb(?:\+srv)?://(?:[^@/]*@)?[^@/]+/([^@/?$]+)(?:\?[^@]*)?", uri)
    return unquote(match[1]) if match and match[1] != "admin" else None
