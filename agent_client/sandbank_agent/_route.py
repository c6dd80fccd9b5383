"""The way to a relay: its address, the proxy before it, and whose certificates to trust."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from functools import cached_property, lru_cache
from urllib.parse import quote, urlsplit

from ._proxy import proxy_for
from .errors import CertificateError, ConfigError, ProtocolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from typing import Union

    File = Union[str, os.PathLike[str]]

HTTP, WEBSOCKET = ("http", "https"), ("ws", "wss")
# What the kernel takes counts as sent, so on a slow link megabytes there would pass for silence.
_MAX_UNSENT = 128 * 1024

# OpenSSL's codes for a certificate that does not verify, and its words for an answer in plain text.
_OUT_OF_DATE, _OTHER_NAME = (9, 10), (62, 64)
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


class Route:
    """Made from a relay's base URL, with or without `/rpc` at its end.

    Connecting blocks. It raises `OSError` where trying again may help, else a `SandbankError`.
    """

    def __init__(
        self, url: str, ca_file: File | None = None, schemes: tuple[str, ...] = HTTP + WEBSOCKET
    ) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url)
            self.secure = parts.scheme in ("https", "wss")
            default_port = 443 if self.secure else 80
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port or default_port
            usable = parts.scheme in schemes and self.host
        except ValueError:
            usable = False
        if not usable or not url.isprintable() or " " in url or "@" in url:
            shown = url.rpartition("@")[2]  # never a password
            raise ConfigError(
                f"expected a URL like {schemes[0]}://127.0.0.1:4000 or "
                f"{schemes[1]}://relay.example.com, without a login, got {shown!r}"
            )
        name = f"[{self.host}]" if ":" in self.host else self.host
        self.target = f"{name}:{self.port}"
        self.headers = {"Host": (name if self.port == default_port else self.target).encode()}
        self.path = quote(parts.path.rstrip("/").removesuffix("/rpc"), "/%:+,;=") + "/rpc"
        self.url = f"{parts.scheme}://{self.target if parts.port else name}{self.path}"
        self.proxy = proxy_for(self.host, self.port, self.secure)
        ca_file = ca_file or os.environ.get("SANDBANK_CA_FILE", "").strip()
        if self.secure and ca_file:
            self.tls = _trusting(os.path.expanduser(ca_file))

    def __str__(self) -> str:
        return f"{self.url} through {self.proxy}" if self.proxy else self.url

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """The system's authorities are slow to load, so that waits for the first connection."""
        places = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        return _trusting_system(places) if self.secure else None

    def connect(self, timeout: float, tunnel: bool = True) -> socket.socket:
        """A socket to the relay, its certificate verified. Without `tunnel`, one to the proxy."""
        tls = self.tls
        sock = self.dial(timeout, tunnel)
        if not tls:
            return sock
        with sock:  # wrapping takes its descriptor over
            try:
                return tls.wrap_socket(sock, server_hostname=self.host)
            except OSError as error:
                raise self.explain(error) from None

    def dial(self, timeout: float, tunnel: bool = True) -> socket.socket:
        """Like `connect`, but leaves the handshake of TLS to the caller."""
        first = self.proxy or self
        sock = socket.create_connection((first.host, first.port), timeout)
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(AttributeError, OSError):  # not every system has it
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT)
            if self.proxy and tunnel:
                self.proxy.tunnel(sock, self.target)
        except BaseException:
            sock.close()
            raise
        return sock

    def explain(self, error: OSError) -> Exception:
        """What to raise for a failed handshake: `error` itself, if trying again may help."""
        import ssl

        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = "set SANDBANK_CA_FILE (or ca_file) to the PEM file of the CA that signed it"
            if error.verify_code in _OTHER_NAME:
                remedy = "use a name that it is made out to, or give the relay one for this name"
            elif error.verify_code in _OUT_OF_DATE:
                remedy = "renew it, or check this machine's clock"
            cause = error.verify_message.rstrip(".")
            return CertificateError(f"cannot trust the certificate of {self} ({cause}): {remedy}")
        if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
            return ProtocolError(
                f"{self} does not speak TLS: use http://, or start the relay with --tls-cert"
            )
        return error


@lru_cache(maxsize=1)
def _trusting_system(places: object) -> ssl.SSLContext:
    """Shared while OpenSSL's `places` stay the same: a supervisor makes thousands of clients."""
    return _trusting(None)


def _trusting(ca_file: str | None) -> ssl.SSLContext:
    import ssl

    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(
            f"cannot use the CA file {ca_file}: {cause}. Set SANDBANK_CA_FILE (or ca_file) to a "
            "file with -----BEGIN CERTIFICATE----- in it"
        ) from None
    context.minimum_version = ssl.TLSVersion.TLSv1_2  # Python 3.9 would go lower
    return context
