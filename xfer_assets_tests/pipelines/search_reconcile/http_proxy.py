"""An HTTP proxy for a sandbox server that lets a test record requests and rewrite responses."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

import urllib3

from xfer_assets.demo.servers.process import HOST
from xfer_assets_tests.support.http_server import start_http_server

REQUEST_TIMEOUT_SECONDS = 60  # OpenSearch exceeds urllib3's default of 3 seconds under CPU load


@dataclass
class ProxiedRequest:
    upstream_port: int
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def operation(self):
        """The API operation name, such as Scan or _bulk."""
        target = self.headers.get("X-Amz-Target")
        return target.split(".")[1] if target else self.path.split("?")[0].split("/")[-1]

    @property
    def json_body(self):
        return json.loads(self.body)

    def forward_request(self, body=None):
        """Send the request upstream, with `body` if specified, and return the response's status and body."""
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        headers = {
            header_name: header_value
            for header_name, header_value in self.headers.items()
            if header_name not in ("Host", "Content-Length")
        }
        url = f"http://{HOST}:{self.upstream_port}{self.path}"
        response = urllib3.request(
            self.method, url, body=body or self.body or None, headers=headers, timeout=REQUEST_TIMEOUT_SECONDS
        )
        return response.status, response.data


@contextmanager
def run_http_proxy(upstream_port, handle_request, tls_context=None):
    """Yield the proxy's URL and recorded requests. `handle_request` returns (status, body), or None to forward."""
    requests = []

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(request := ProxiedRequest(upstream_port, self.command, self.path, dict(self.headers), body))
            status, response = handle_request(request) or request.forward_request()
            response = response if isinstance(response, bytes) else json.dumps(response).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(response)))
            self.end_headers()
            self.wfile.write(response)

        do_DELETE = do_GET = do_POST

    with start_http_server(ProxyHandler, tls_context) as url:
        yield url, requests
