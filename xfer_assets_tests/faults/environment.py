"""Lazily started servers, each behind a fault injection proxy that the runs connect to."""

import os
from collections import Counter
from contextlib import ExitStack
from functools import cached_property, partial

import boto3
import pymongo

from xfer_assets.demo.servers.dynamodb import start_moto
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.demo.servers.minio import start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.opensearch import start_opensearch
from xfer_assets.demo.servers.process import HOST, create_temporary_directory, override_environment
from xfer_assets.demo.servers.simpledb import start_simpledb
from xfer_assets_tests.support.proxy import start_fault_proxy

_SERVER_FACTORIES = {
    "mongo": start_mongod,
    "s3": start_minio,
    "dynamodb": start_moto,
    "opensearch": start_opensearch,
    "simpledb": start_simpledb,
}


class FaultEnvironment(ExitStack):
    """`proxy_env` points to the proxies, and `os.environ` points directly to the servers.

    `request_hook` is called with the server name before each request, and may return a `NetworkFault`.
    """

    def __init__(self, **server_factories):
        """`server_factories` overrides, by server name, the context manager that provides the server."""
        super().__init__()
        self._server_factories = _SERVER_FACTORIES | server_factories
        self.enter_context(override_environment())
        self.directory = self.enter_context(create_temporary_directory("faults"))
        self.proxy_env, self._started_servers, self._clients = {}, set(), {}
        self.set_request_hook()

    def set_request_hook(self, request_hook=lambda server_name: None):
        self.request_counts, self.request_hook = Counter(), request_hook

    def start_server(self, server_name):
        if server_name in self._started_servers:
            return
        self._started_servers.add(server_name)
        server = self.enter_context(self._server_factories[server_name]())
        port = self.enter_context(start_fault_proxy(server.port, partial(self._handle_request, server_name)))
        os.environ |= server.env
        for variable, value in server.env.items():
            self.proxy_env[variable] = value.replace(f"{HOST}:{server.port}", f"{HOST}:{port}")
        if server_name == "mongo":  # otherwise server discovery would bypass the proxy
            self.proxy_env["MONGO_URI"] += "?directConnection=true"
            # Without a timeout in the URI, a run that a test suspends during its first ping fails after 4 s.
            self.proxy_env["MONGO_URI"] += "&serverSelectionTimeoutMS=30000"

    @cached_property
    def inbox(self):
        """The Mailpit server. It has no proxy: an interrupted send may have been delivered, so it is not retried."""
        server = self.enter_context(start_mailpit())
        self.proxy_env |= server.env
        return server

    def _handle_request(self, server_name):
        self.request_counts[server_name] += 1
        return self.request_hook(server_name)

    def get_aws_client(self, service):
        if service not in self._clients:
            self._clients[service] = boto3.Session().client(service)
        return self._clients[service]

    def get_mongo_client(self, uri):
        if uri not in self._clients:
            self._clients[uri] = self.enter_context(pymongo.MongoClient(uri))
        return self._clients[uri]
