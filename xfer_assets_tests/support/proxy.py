"""A TCP proxy on loopback that injects faults between a client and a sandbox server."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from xfer_assets.demo.servers.process import HOST

# Disconnect before the server receives the request, after it has processed it, or halfway through the
# response; or return an HTTP error without forwarding the request.
NetworkFault = Literal["drop request", "drop response", "truncate response", "500", "503"]
type FaultSelector = Callable[[], NetworkFault | None]

_ERROR_CODES_BY_STATUS = {"500": "InternalError", "503": "SlowDown"}


def _build_error_response(status: str) -> bytes:
    body = f"<Error><Code>{_ERROR_CODES_BY_STATUS[status]}</Code><Message>Injected</Message></Error>"
    headers = f"HTTP/1.1 {status} Injected\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{headers}\r\n\r\n{body}".encode()


class _ProxyConnection:
    """One client connection. An exchange starts with the first client data after a server response."""

    def __init__(self, select_fault: FaultSelector, client: socket.socket, server: socket.socket) -> None:
        self._select_fault, self._client, self._server = select_fault, client, server
        self._is_new_exchange = True
        self._fault: NetworkFault | None = None

    def forward_requests(self) -> None:
        with self._shutdown_sockets_on_exit():
            while chunk := self._client.recv(1 << 18):
                if self._is_new_exchange:
                    self._is_new_exchange = False
                    self._fault = self._select_fault()
                    if self._fault in _ERROR_CODES_BY_STATUS:
                        self._client.sendall(_build_error_response(self._fault))
                if self._fault == "drop request":
                    return
                # The body of a rejected request is drained, because closing early would reset the connection.
                if self._fault not in _ERROR_CODES_BY_STATUS:
                    self._server.sendall(chunk)

    def forward_responses(self) -> None:
        with self._shutdown_sockets_on_exit():
            while chunk := self._server.recv(1 << 18):
                if chunk.startswith(b"HTTP/1.1 100") and chunk.endswith(b"\r\n\r\n"):
                    self._client.sendall(chunk)  # 100 Continue is not the final response
                elif self._fault:
                    self._client.sendall(chunk[: len(chunk) // 2 * (self._fault == "truncate response")])
                    return
                else:
                    self._is_new_exchange = True
                    self._client.sendall(chunk)

    @contextmanager
    def _shutdown_sockets_on_exit(self) -> Iterator[None]:
        with suppress(OSError):
            yield
        for peer_socket in (self._client, self._server):
            with suppress(OSError):
                peer_socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def start_fault_proxy(port: int, select_fault: FaultSelector) -> Iterator[int]:
    """Yield the port of a proxy to the sandbox server on `port`.

    `select_fault` is called before each request, which is blocked until it returns a fault or None.
    """

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((HOST, port)) as server:
                for peer_socket in (server, self.request):
                    peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = _ProxyConnection(select_fault, self.request, server)
                response_thread = threading.Thread(target=connection.forward_responses, daemon=True)
                response_thread.start()
                connection.forward_requests()
                response_thread.join()

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 256

    with Listener((HOST, 0), Handler) as listener:
        listener_thread = threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True)
        listener_thread.start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
            listener_thread.join()
