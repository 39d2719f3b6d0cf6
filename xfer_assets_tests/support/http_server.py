"""An in-process HTTP server on loopback."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from xfer_assets.demo.servers.process import HOST


@contextmanager
def start_http_server(
    handler_class: type[BaseHTTPRequestHandler], tls_context: ssl.SSLContext | None = None
) -> Iterator[str]:
    """Yield the URL of an HTTP/1.1 server that uses `handler_class` and logs nothing."""
    attributes = {"protocol_version": "HTTP/1.1", "disable_nagle_algorithm": True, "log_message": lambda *_: None}
    with ThreadingHTTPServer((HOST, 0), type("Handler", (handler_class,), attributes)) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server_thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        server_thread.start()
        try:
            yield f"{'https' if tls_context else 'http'}://{HOST}:{server.server_port}"
        finally:
            server.shutdown()
            server_thread.join()
