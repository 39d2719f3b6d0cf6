"""Connections as Dagster resources. While active, each overrides one environment variable in this process."""

from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import dagster as dg
import pymongo
from pydantic import Field

from xfer_assets.engine.documents import Document
from xfer_assets.errors import XferError, override_env
from xfer_assets.stores.mongo import connection

_ENV_NAME_DESCRIPTION = "The name of the environment variable whose value this resource supplies."


def _create_secret_field(description: str) -> Any:
    return Field(description=description, repr=False, json_schema_extra={"dagster__is_secret": True})


class ConnectionResource(dg.ConfigurableResource[Any]):
    """Supplies the value of `env_name` from resource initialization until teardown."""

    env_name: str

    @abstractmethod
    def _get_connection_string(self) -> str: ...

    def _activate_override(self) -> AbstractContextManager[None]:
        connection_string = self._get_connection_string()
        if isinstance(connection_string, dg.EnvVar):  # Dagster resolves it only for a step or a sensor tick
            connection_string = connection_string.get_value() or ""
        return override_env(self.env_name, connection_string)

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Generator[Self]:
        with self._activate_override():
            yield self


class MongoResource(ConnectionResource):
    """A MongoDB deployment, for the pipelines whose `uri_env` equals `env_name`."""

    uri: str = _create_secret_field("The mongodb:// or mongodb+srv:// URI.")
    env_name: str = Field("MONGO_URI", description=_ENV_NAME_DESCRIPTION)

    def _get_connection_string(self) -> str:
        return self.uri

    def get_client(self) -> pymongo.MongoClient[Document]:
        """Return the client for `uri`. The process shares it, so callers must not close it."""
        with self._activate_override():
            return connection.get_client(self.env_name)


class _UrlResource(ConnectionResource):
    url: str = _create_secret_field("The server's URL, with any user and password.")

    def _get_connection_string(self) -> str:
        return self.url


class SmtpResource(_UrlResource):
    """An SMTP server, for the reports whose `url_env` equals `env_name`."""

    env_name: str = Field("SMTP_URL", description=_ENV_NAME_DESCRIPTION)


class OpenSearchResource(_UrlResource):
    """An OpenSearch cluster, for the pipelines whose `url_env` equals `env_name`."""

    env_name: str = Field("OPENSEARCH_URL", description=_ENV_NAME_DESCRIPTION)


class WarehouseResource(_UrlResource):
    """A PostgreSQL or Redshift warehouse, for the pipelines whose `url_env` equals `env_name`."""

    env_name: str = Field("WAREHOUSE_URL", description=_ENV_NAME_DESCRIPTION)


def index_resources_by_key(
    **arguments: ConnectionResource | Sequence[ConnectionResource] | None,
) -> dict[str, ConnectionResource]:
    """Key each resource by its parameter name, plus `_<env_name>` for the elements of a list after the first."""
    resources: dict[str, ConnectionResource] = {}
    for parameter_name, argument in arguments.items():
        if argument is None:
            continue
        for index, resource in enumerate(argument if isinstance(argument, list | tuple) else [argument]):
            if not isinstance(resource, ConnectionResource):
                raise XferError(
                    f"`{parameter_name}` must be an xfer_assets connection resource, not {type(resource).__name__}"
                )
            if not resource.env_name.isidentifier():
                raise XferError(f"`env_name` of `{parameter_name}` must be the name of an environment variable")
            key = f"{parameter_name}_{resource.env_name.lower()}" if index else parameter_name
            if key in resources or any(
                other_resource.env_name == resource.env_name for other_resource in resources.values()
            ):
                raise XferError(
                    f"Two resources have env_name={resource.env_name!r}", "Set a distinct `env_name` on each."
                )
            resources[key] = resource
    return resources


def bind_resources(definitions: dg.Definitions, resources: Mapping[str, ConnectionResource]) -> dg.Definitions:
    """Add `resources`, and make each IO manager of `definitions` require them.

    Dagster then initializes them for each step that uses one of those IO managers, which includes
    distributed steps and a user's downstream asset.
    """
    if not resources:
        return definitions

    def add_requirements(resource: Any) -> Any:
        if not isinstance(resource, dg.IOManager):
            return resource
        return dg.IOManagerDefinition(lambda _: resource, required_resource_keys=set(resources))

    return dg.Definitions(
        assets=definitions.assets,
        asset_checks=definitions.asset_checks,
        jobs=definitions.jobs,
        schedules=definitions.schedules,
        sensors=definitions.sensors,
        resources={key: add_requirements(resource) for key, resource in (definitions.resources or {}).items()}
        | dict(resources),
    )
