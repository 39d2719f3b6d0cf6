"""An SMTP client. Certificates are always verified, and a password is never sent without TLS."""

import smtplib
import ssl
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from xfer_assets.errors import TransientError, XferError, get_required_env

MAX_ENVELOPE_RECIPIENT_COUNT = 50  # the limit of Amazon SES

_EXAMPLE_URL = "smtp://user:<password>@mail.example.com:587"
_TIMEOUT_SECONDS = 60
_DEFAULT_PORTS = {"smtp": 25, "smtps": 465}
_MESSAGE_TOO_LARGE_CODE = 552


class MessageTooLargeError(XferError):
    """The message exceeds the server's size limit."""


@dataclass(frozen=True)
class SmtpClient:
    """`smtps://` uses implicit TLS; `smtp://` upgrades with STARTTLS if the server supports it."""

    url_env: str
    scheme: str
    host: str
    port: int
    user: str
    password: str = field(repr=False)
    is_tls_disabled: bool

    @classmethod
    def from_environment(cls, url_env: str) -> SmtpClient:
        url_text = get_required_env(url_env, _EXAMPLE_URL)
        try:
            url = urlsplit(url_text)
            has_supported_components = url.query in ("", "tls=off") and url.path in ("", "/") and not url.fragment
            if not (url.hostname and has_supported_components) or bool(url.username) != bool(url.password):
                raise ValueError
            default_port = _DEFAULT_PORTS[url.scheme]
            port = url.port or (587 if url.username and url.scheme == "smtp" else default_port)
        except ValueError, KeyError:
            raise XferError(
                f"{url_env} is not a valid SMTP URL",
                f"Set {url_env} to {_EXAMPLE_URL} or smtps://..., with special characters percent-encoded.",
            ) from None
        user, password = unquote(url.username or ""), unquote(url.password or "")
        return cls(url_env, url.scheme, url.hostname, port, user, password, bool(url.query))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def send_message(self, sender: str, recipients: Sequence[str], message: bytes) -> dict[str, XferError]:
        """Send `message` once. Return the error of each rejected address in `recipients`; the others were accepted.

        `TransientError` means that the server accepted `message` for no recipient, so a retry is safe.
        """
        with self._translate_errors(), closing(self._open_connection()) as server:
            self._start_session(server)
            max_message_bytes = server.esmtp_features.get("size", "")
            if max_message_bytes.isdecimal() and 0 < int(max_message_bytes) < len(message):
                raise MessageTooLargeError(
                    f"The mail server {self} accepts messages of at most {int(max_message_bytes):,} bytes, "
                    f"but the message has {len(message):,} bytes"
                )
            if (reply := server.mail(sender))[0] != 250:
                raise self._build_response_error(f"the sender {sender}", *reply)
            replies = {address: server.rcpt(address) for address in recipients}
            errors_by_recipient = {
                address: self._build_response_error(address, *reply)
                for address, reply in replies.items()
                if reply[0] not in (250, 251)
            }
            if len(errors_by_recipient) < len(replies):
                self._send_data(server, message)
            with suppress(OSError):
                server.quit()
            return errors_by_recipient

    def _open_connection(self) -> smtplib.SMTP:
        try:
            if self.scheme == "smtps":
                context = ssl.create_default_context()
                return smtplib.SMTP_SSL(self.host, self.port, timeout=_TIMEOUT_SECONDS, context=context)
            return smtplib.SMTP(self.host, self.port, timeout=_TIMEOUT_SECONDS)
        except ssl.SSLError, smtplib.SMTPResponseException:
            raise
        except OSError as error:
            raise XferError(
                f"Cannot connect to the mail server {self}: {error}",
                f"Check {self.url_env} (port 465 requires smtps://), and that the server is running.",
            ) from None

    def _start_session(self, server: smtplib.SMTP) -> None:
        server.ehlo_or_helo_if_needed()
        if self.scheme == "smtp" and server.has_extn("starttls") and not self.is_tls_disabled:
            server.starttls(context=ssl.create_default_context())
            server.ehlo()
        if self.user:
            if not isinstance(server.sock, ssl.SSLSocket):
                raise XferError(
                    f"The connection to {self} has no TLS, so the password was not sent",
                    f"Set {self.url_env} to a STARTTLS port, an smtps:// URL, or a relay that requires no password.",
                )
            try:
                server.login(self.user, self.password)
            except UnicodeEncodeError:
                raise XferError(f"The user and password in {self.url_env} must be ASCII") from None

    def _send_data(self, server: smtplib.SMTP, message: bytes) -> None:
        try:
            reply_code, reply_text = server.data(message)
        except smtplib.SMTPResponseException:
            raise
        except OSError:
            raise XferError(
                f"The mail server {self} disconnected before it acknowledged the message, so delivery is unknown",
                "If the message is not delivered, rerun the mail asset.",
            ) from None
        if reply_code == _MESSAGE_TOO_LARGE_CODE:
            raise MessageTooLargeError(*self._build_response_error("the message", reply_code, reply_text).args)
        if reply_code != 250:
            raise self._build_response_error("the message", reply_code, reply_text)

    def _build_response_error(self, rejected_subject: str, reply_code: int, reply_text: bytes | str) -> XferError:
        decoded_text = reply_text.decode(errors="replace") if isinstance(reply_text, bytes) else reply_text
        reply = " ".join([str(reply_code), *decoded_text.split()])[:300]
        error_message = f"The mail server {self} rejected {rejected_subject}: {reply}"
        if 400 <= reply_code < 500:
            return TransientError(error_message, "Rerun the mail asset later.")
        return XferError(error_message, f"Check `mail` and {self.url_env}.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except smtplib.SMTPAuthenticationError as error:
            raise self._build_response_error("the user and password", error.smtp_code, "") from None
        except smtplib.SMTPResponseException as error:
            raise self._build_response_error("the connection", error.smtp_code, error.smtp_error) from None
        except ssl.SSLCertVerificationError as error:
            raise XferError(
                f"The certificate of the mail server {self} is not trusted: {error.verify_message}",
                f"Use the certificate's host name in {self.url_env}. For a private CA, set SSL_CERT_FILE.",
            ) from None
        except OSError as error:  # smtplib's exceptions are subclasses of OSError
            error_message = f"The mail server {self} failed: {error}"
            if isinstance(error, smtplib.SMTPServerDisconnected | ConnectionError | TimeoutError):
                raise TransientError(error_message, "Rerun the mail asset when the server is available.") from None
            raise XferError(error_message, f"Check the scheme and the port in {self.url_env}.") from None
