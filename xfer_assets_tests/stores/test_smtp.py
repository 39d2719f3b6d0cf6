import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.demo.servers.process import HOST, find_free_port
from xfer_assets.errors import TransientError, XferError
from xfer_assets.stores.smtp import SmtpClient


@pytest.fixture(scope="module")
def tls_arguments(tmp_path_factory):
    """Mailpit arguments for a self-signed certificate. The certificate path is at index 1."""
    directory = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=mail"
    command += f" -addext subjectAltName=IP:{HOST}"
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    (directory / "users").write_text("ann:p@ssword\n")
    return ["--smtp-tls-cert", directory / "cert", "--smtp-tls-key", directory / "key"]


@pytest.fixture
def send_message(monkeypatch):
    def send_to_url(url):
        monkeypatch.setenv("SMTP_URL", url)
        message = b"Subject: hello\r\n\r\n.\r\nbye\r\n"
        return SmtpClient.from_environment("SMTP_URL").send_message("a@example.com", ["b@example.com"], message)

    return send_to_url


@pytest.mark.parametrize(("scheme", "mode"), [("smtp", "starttls"), ("smtps", "tls")])
def test_password_is_sent_only_to_a_trusted_server(tls_arguments, send_message, monkeypatch, scheme, mode):
    auth_arguments = ["--smtp-auth-file", tls_arguments[1].with_name("users")]
    with start_mailpit(*tls_arguments, *auth_arguments, f"--smtp-require-{mode}") as server:
        url = f"{scheme}://ann:p%40ssword@{HOST}:{server.port}"
        with pytest.raises(XferError, match=r"certificate .* is not trusted"):
            send_message(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tls_arguments[1]))
        with pytest.raises(XferError, match="rejected the user and password"):
            send_message(url.replace("word", "invalid"))
        assert send_message(url) == {}
        (message,) = server.fetch_messages()
        assert message.get_content().split() == [".", "bye"]


def test_password_is_not_sent_without_tls(tls_arguments, send_message):
    insecure_arguments = ["--smtp-auth-accept-any", "--smtp-auth-allow-insecure"]
    for arguments, query in (([], ""), (tls_arguments, "?tls=off")):
        with start_mailpit(*insecure_arguments, *arguments) as server:
            with pytest.raises(XferError, match="password was not sent"):
                send_message(f"smtp://ann:secret@{HOST}:{server.port}{query}")
            send_message(f"smtp://{HOST}:{server.port}{query}")
            assert len(server.fetch_messages()) == 1


def test_reply_451_raises_transient_error(send_message):
    chaos_arguments = ["--enable-chaos", "--chaos-triggers", "Sender:451:100"]
    with start_mailpit(*chaos_arguments) as server, pytest.raises(TransientError, match="451"):
        send_message(server.env["SMTP_URL"])


def test_disconnect_after_data_is_not_retryable(send_message):
    def disconnect_after_data():
        with listener.accept()[0] as connection, connection.makefile("rb") as lines:
            connection.settimeout(30)
            connection.sendall(b"220 hello\r\n")
            while lines.readline().lower() not in (b"data\r\n", b""):
                connection.sendall(b"250 ok\r\n")
            connection.sendall(b"354 start mail input\r\n")
            while lines.readline() not in (b".\r\n", b""):
                pass

    with socket.create_server((HOST, 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(30)
        server_future = executor.submit(disconnect_after_data)
        with pytest.raises(XferError, match="delivery is unknown") as exc_info:
            send_message(f"smtp://{HOST}:{listener.getsockname()[1]}")
        server_future.result()
    assert not isinstance(exc_info.value, TransientError)


def test_connection_to_a_closed_port_raises(send_message):
    with pytest.raises(XferError, match="Cannot connect to the mail server"):
        send_message(f"smtp://{HOST}:{find_free_port()}")


@pytest.mark.parametrize("url", ["{}:25", "http://{}", "smtp://ann:hun/ter2@{}", "smtp://{}?tsl=1"])
def test_invalid_url_error_omits_the_url(monkeypatch, url):
    monkeypatch.setenv("SMTP_URL", url.format(HOST))
    with pytest.raises(XferError, match="not a valid SMTP URL") as exc_info:
        SmtpClient.from_environment("SMTP_URL")
    assert "ter2" not in str(exc_info.value)
