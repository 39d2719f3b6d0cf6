"""MongoDB clients configured from environment variables, and translation of driver errors to `XferError`."""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pymongo
from pymongo import errors as mongo_errors
from pymongo.collection import Collection
from pymongo.database import Database

from xfer_assets.engine.documents import Document
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import NotFoundError, TransientError, XferError, get_required_env, suggest_names

_EXAMPLE_URI = "mongodb://user:<password>@host:27017"
_INITIAL_PING_TIMEOUT_SECONDS = 4
_DEFAULT_CLIENT_OPTIONS = {
    "appname": "xfer-assets",
    "socketTimeoutMS": 1_800_000,
    "connectTimeoutMS": 10_000,
    "w": "majority",  # with an arbiter, the server's default is 1, and a failover rolls such writes back
    "wTimeoutMS": 60_000,
}
_TIMEOUT_OPTIONS = {"serverselectiontimeoutms", "connecttimeoutms", "sockettimeoutms", "timeoutms"}
_WRITE_CONCERN_TIMEOUT_CODE = 64
_AUTHENTICATION_FAILED_CODE = 18
REPLICATION_HINT = "A data-bearing member of the replica set is down or lagging: check rs.status(), and rerun."
_AUTH_ERROR_CODES = {13, 18, 8000}  # Unauthorized, AuthenticationFailed, and Atlas's code for both
# An unreachable host, an election, a shutdown, or a cursor that was killed or timed out.
TRANSIENT_CODES = frozenset(
    {6, 7, 43, 89, 91, 133, 134, 175, 189, 237, 262, 9001, 10107, 11600, 11601, 11602, 13435, 13436}
)
_clients: dict[str, pymongo.MongoClient[Document]] = {}
_lock = threading.Lock()
_used_clients = ContextVar[dict[str, pymongo.MongoClient[Document]] | None]("used_clients", default=None)


def get_client(uri_env: str) -> pymongo.MongoClient[Document]:
    """Return the cached client for the URI in the variable `uri_env`. An incorrect URI fails within seconds."""
    uri = get_required_env(uri_env, _EXAMPLE_URI)
    with _lock:
        if uri not in _clients:
            _clients[uri] = _create_client(uri, uri_env)
        if (used_clients := _used_clients.get()) is not None:
            used_clients[uri_env] = _clients[uri]
        return _clients[uri]


@contextmanager
def raise_on_lost_connection() -> Iterator[None]:
    """Raise after the block if a client that it used has no reachable server, as after an abandoned query."""
    used_clients: dict[str, pymongo.MongoClient[Document]] = {}
    with _used_clients.set(used_clients):
        yield
    for uri_env, client in used_clients.copy().items():
        if not client.topology_description.has_known_servers:
            raise TransientError(
                f"Cannot connect to MongoDB: no server in {uri_env} responds", "Check that the server is running."
            )


@retry_transient_errors
def _create_client(uri: str, uri_env: str) -> pymongo.MongoClient[Document]:
    address, _, query = uri.partition("?")
    uri_options = dict(option.partition("=")[::2] for option in re.split("[&;]", query.lower()))
    options = {
        option_name: option_value
        for option_name, option_value in _DEFAULT_CLIENT_OPTIONS.items()
        if option_name.lower() not in uri_options
    }
    if uri_options.get("w") == "0":  # row counts and leases require the server's acknowledgement
        options["w"] = 1
    client = _construct_client(uri, uri_env, options)
    has_timeouts = not _TIMEOUT_OPTIONS.isdisjoint(uri_options)
    try:
        with pymongo.timeout(None if has_timeouts else _INITIAL_PING_TIMEOUT_SECONDS):
            # Ping any member, so that an election is not reported as an incorrect address.
            client.admin.command("ping", read_preference=pymongo.ReadPreference.NEAREST)
    except mongo_errors.PyMongoError as error:
        client.close()
        hint = f"Check the address, user and password in {uri_env}, and that the server is running."
        has_database = address.partition("://")[2].rpartition("@")[2].partition("/")[2] not in ("", "admin")
        is_authentication_failure = getattr(error, "code", None) == _AUTHENTICATION_FAILED_CODE
        if is_authentication_failure and has_database and "authsource" not in uri_options:
            hint += " The URI's database is the authentication database: for a user in `admin`, add `authSource=admin`."
        was_reachable = isinstance(error, mongo_errors.ConnectionFailure) and (
            not error.timeout or (has_timeouts and isinstance(error, mongo_errors.NetworkTimeout))
        )
        error_type = TransientError if was_reachable else XferError
        raise error_type(f"Cannot connect to MongoDB: {_summarize_error(error)}", hint) from None
    return client


def _construct_client(uri: str, uri_env: str, options: dict[str, Any]) -> pymongo.MongoClient[Document]:
    try:
        if not uri.startswith(("mongodb://", "mongodb+srv://")):
            raise ValueError
        with warnings.catch_warnings(action="error", category=UserWarning):  # a misspelt option
            warnings.filterwarnings("ignore", "You appear to be connected to")  # DocumentDB or Cosmos DB
            return pymongo.MongoClient(uri, tz_aware=True, datetime_conversion="DATETIME_AUTO", connect=True, **options)
    except (mongo_errors.PyMongoError, ValueError, OSError, UserWarning) as error:
        # The driver's message may contain part of an unescaped password.
        if type(cause := error.__context__).__module__.startswith("dns."):
            from dns.resolver import LifetimeTimeout, NoNameservers

            raise (TransientError if isinstance(cause, LifetimeTimeout | NoNameservers) else XferError)(
                f"The DNS lookup of the mongodb+srv host in {uri_env} failed ({type(cause).__name__})",
                "Check the host name and the DNS resolver.",
            ) from None
        raise XferError(
            f"{uri_env} is not a valid MongoDB URI",
            f"Set {uri_env} to {_EXAMPLE_URI}, with special characters percent-encoded, and check the "
            "spelling of its options and the file paths in them.",
        ) from None


def _summarize_error(error: mongo_errors.PyMongoError) -> str:
    summary = str(error)
    for detail_separator in (" (configured timeouts", ", Timeout: ", ", full error: "):
        summary = summary.partition(detail_separator)[0]
    return summary[:600]


@contextmanager
def translate_errors(subject: object) -> Iterator[None]:
    """Translate driver errors to `XferError`, or to `TransientError` if they are retryable."""
    try:
        yield
    except mongo_errors.PyMongoError as error:
        code = getattr(error, "code", None)
        if (
            isinstance(error, mongo_errors.OperationFailure)
            and isinstance(subject, Namespace)
            and subject.has_masked_fields
        ):
            # The original exception is modified, because Dagster stores even a suppressed exception context.
            code_name = (error.details or {}).get("codeName", "unnamed")
            error.args = (f"error {code} ({code_name}), whose message is omitted because it can quote a masked value",)
        message = f"MongoDB failed on {subject}: {_summarize_error(error)}"
        if code == _WRITE_CONCERN_TIMEOUT_CODE:
            raise XferError(
                f"A write to {subject} was not replicated to enough members within `wTimeoutMS`",
                f"{REPLICATION_HINT} `w=1` in the URI accepts writes that a failover can roll back.",
            ) from None
        if isinstance(error, mongo_errors.ConnectionFailure) or code in TRANSIENT_CODES:
            raise TransientError(message, "Rerun the partition when the server is available.") from None
        hint = "Check the user's roles." if code in _AUTH_ERROR_CODES else "Check the pipeline's settings."
        raise XferError(message, hint) from None


@dataclass(frozen=True)
class Namespace:
    """A collection and the environment variable with its server's URI. It is picklable and contains no secret."""

    uri_env: str
    database: str
    collection: str
    is_primary_only: bool = field(default=False, compare=False)  # if True, the URI's readPreference is ignored
    has_masked_fields: bool = field(default=False, compare=False)  # if True, errors omit the server's message

    def __str__(self) -> str:
        return f"{self.database}.{self.collection}"

    @property
    def db(self) -> Database[Document]:
        with translate_errors(self):
            read_preference = pymongo.ReadPreference.PRIMARY if self.is_primary_only else None
            return get_client(self.uri_env).get_database(self.database, read_preference=read_preference)

    @property
    def is_mongos(self) -> bool:
        return self.db.client.topology_description.topology_type_name in ("Sharded", "LoadBalanced")

    def pin_to_primary(self) -> Self:
        return replace(self, is_primary_only=True)

    def run_write_command(self, command: Document) -> Document:
        """Run `command` with its `writeConcern`, or by default the client's, which `Database.command` ignores."""
        database = self.db
        write_concern = command.get("writeConcern", database.write_concern.document)
        with translate_errors(self):
            response = database.command({**command, "writeConcern": write_concern})
            if error := response.get("writeConcernError"):
                raise mongo_errors.WriteConcernError(error["errmsg"], error["code"])
        return response

    def create_indexes(self, indexes: list[Document]) -> None:
        """Build `indexes`. By default the server would wait indefinitely for a member that is down."""
        command: Document = {"createIndexes": self.collection, "indexes": indexes}
        try:
            self.run_write_command(command | {"commitQuorum": self.db.write_concern.document["w"]})
        except XferError as error:
            if "commitquorum" not in error.message.lower().replace(" ", ""):
                raise
            self.run_write_command(command)  # a standalone server rejects the option

    def get_collection(self) -> Collection[Document]:
        with translate_errors(self):
            return self.db[self.collection]

    def find_collection_info(self) -> Document | None:
        """Return the `listCollections` entry (type, options and UUID), or None if the collection is missing."""
        with translate_errors(self):
            cursor = self.db.list_collections(filter={"name": self.collection})
            return next(map(dict, cursor), None)

    def resolve_view(self, collection_info: Document) -> tuple[Self, Document | None, list[Document]]:
        """Follow `viewOn` from `collection_info`, the entry of this namespace, until a namespace is not a view.

        Return that namespace, its entry (None if it is missing), and the stages of the views in execution order.
        """
        namespace, view_stages = self, list[Document]()
        while collection_info["type"] == "view":
            view_stages[:0] = collection_info["options"].get("pipeline", [])
            namespace = replace(namespace, collection=collection_info["options"]["viewOn"])
            if not (base_info := namespace.find_collection_info()):
                return namespace, None, view_stages
            collection_info = base_info
        return namespace, collection_info, view_stages

    def get_collection_info(self) -> Document:
        """Return `find_collection_info()`, or raise `NotFoundError` with similar names if it is None."""
        if collection_info := self.find_collection_info():
            return collection_info
        with translate_errors(self):
            if collection_names := self.db.list_collection_names(authorizedCollections=True):
                raise NotFoundError(
                    f"Collection {self} does not exist", suggest_names(self.collection, collection_names)
                )
            database_names = self.db.client.list_database_names()
        raise NotFoundError(
            f"Collection {self} does not exist: the database is empty or missing",
            suggest_names(self.database, database_names),
        )
