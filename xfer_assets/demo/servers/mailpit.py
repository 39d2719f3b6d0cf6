"""Launcher of Mailpit, an SMTP server that stores received messages."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from email import message_from_bytes, policy
from email.message import EmailMessage
from http.client import HTTPConnection

from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.process import (
    HOST,
    Server,
    create_temporary_directory,
    find_free_port,
    is_port_open,
    run_process,
)


@dataclass
class Mailpit(Server):
    web_port: int = 0

    def fetch_messages(self) -> list[EmailMessage]:
        """Return the latest 500 received messages, oldest first."""
        summaries = json.loads(self._send_request("GET", "messages?limit=500"))["messages"]
        raw_messages = [self._send_request("GET", f"message/{summary['ID']}/raw") for summary in reversed(summaries)]
        return [message_from_bytes(raw_message, policy=policy.default) for raw_message in raw_messages]

    def delete_messages(self) -> None:
        self._send_request("DELETE", "messages")

    def _send_request(self, method: str, path: str) -> bytes:
        with closing(HTTPConnection(HOST, self.web_port, timeout=30)) as connection:
            connection.request(method, f"/api/v1/{path}")
            return connection.getresponse().read()


@contextmanager
def start_mailpit(*arguments: object) -> Iterator[Mailpit]:
    """Start Mailpit with extra `arguments`. The server's `env` has SMTP_URL and MAILPIT_URL (the web UI)."""
    ports = port, web_port = find_free_port(), find_free_port()
    env = {"SMTP_URL": f"smtp://{HOST}:{port}", "MAILPIT_URL": f"http://{HOST}:{web_port}"}
    with create_temporary_directory("mailpit") as directory:
        command = [install_conda_package("mailpit 1.*") / "bin/mailpit", "--database", directory / "mail.db"]
        options = ["--smtp", f"{HOST}:{port}", "--listen", f"{HOST}:{web_port}"]
        options += ["--disable-version-check", "--smtp-disable-rdns"]
        with run_process([*command, *options, *arguments], directory, lambda: all(map(is_port_open, ports))) as process:
            yield Mailpit(port, process, env, web_port)
