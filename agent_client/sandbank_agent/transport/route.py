"""The route to a relay: its address, any proxy, and the certificates to trust."""

from __future__ import annotations

import http.client
import os
import socket
from binascii import b2a_base64
from contextlib import suppress
from functools import cached_property, lru_cache
from urllib.parse import quote, unquote_to_bytes, urlsplit

from ..errors import CertificateError, ConfigError, ProtocolError, ProxyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from typing import Union

    File = Union[str, os.PathLike[str]]

#: Statuses after which trying again may help.
TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
LOGIN_STATUSES = {401, 407}


class Proxy:
    """An HTTP proxy. Its user and password are kept only in `headers`."""

    def __init__(self, variable: str, url: str) -> None:
        # People leave / and # in a password as they are, and `urlsplit` would find a host in it.
        scheme, _, rest = url.partition("://") if "://" in url else ("http", "", url)
        login, _, place = rest.rpartition("@")
        try:
            parts = urlsplit(f"//{place}")
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port or 80
            usable = scheme.lower() == "http" and self.host
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError(
                f"{variable} must be like http://[USER:PASSWORD@]HOST:PORT; https:// and SOCKS "
                "proxies are not supported. Correct it, or add the relay's host to NO_PROXY"
            )
        self._variable = variable
        self.headers: dict[str, bytes] = {}
        if login:
            pair = unquote_to_bytes(os.fsencode(login if ":" in login else f"{login}:"))
            self.headers["Proxy-Authorization"] = b"Basic " + b2a_base64(pair, newline=False)

    def __str__(self) -> str:
        return f"the proxy in {self._variable}"

    def tunnel(self, sock: socket.socket, target: str) -> None:
        """Turns a connection to the proxy into one to `target`, which is HOST:PORT."""
        sock.sendall(request_head(f"CONNECT {target}", {"Host": target.encode(), **self.headers}))
        with http.client.HTTPResponse(sock, method="CONNECT") as response:
            try:
                response.begin()
            except ConnectionError:
                raise
            except http.client.HTTPException:  # its text could be an echo of the login
                raise ProxyError(f"{self} does not speak HTTP: check its address") from None
        if response.status in TRANSIENT_STATUSES:
            raise ConnectionError(f"the proxy answered with status {response.status}")
        if response.status // 100 != 2:
            raise self.refusal(target, response.status)

    def refusal(self, target: str, status: int) -> ProxyError:
        remedy = "allow that host and port in the proxy"
        if status in LOGIN_STATUSES:
            remedy = "give the right login, as http://USER:PASSWORD@HOST:PORT"
        return ProxyError(
            f"{self} refused to connect to {target}, with status {status}: "
            f"{remedy}, or add the relay's host to NO_PROXY"
        )


def request_head(line: str, headers: dict[str, bytes]) -> bytes:
    fields = [b"%s: %s\r\n" % (name.encode(), value) for name, value in headers.items()]
    return b"%s HTTP/1.1\r\n%s\r\n" % (line.encode(), b"".join(fields))


def proxy_for(host: str, port: int, secure: bool) -> Proxy | None:
    variable, url = _variable("https_proxy" if secure else "http_proxy")
    # Plain HTTP on loopback is how a sandbox reaches its relay, whatever proxy its tools need.
    exempt = _variable("no_proxy")[1] + ("" if secure else ",localhost,127.0.0.0/8,::1")
    if not url or any(_covers(e, host, port) for e in exempt.lower().replace(",", " ").split()):
        return None
    return Proxy(variable, url)


def _variable(name: str) -> tuple[str, str]:
    """Returns a variable's name and value. The lower-case name wins, even with an empty value."""
    # Under CGI, HTTP_PROXY is whatever a visitor put into the Proxy header.
    if name not in os.environ and not (name == "http_proxy" and "REQUEST_METHOD" in os.environ):
        name = name.upper()
    return name, os.environ.get(name, "").strip()


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY names this host, a domain above it or its network."""
    from ipaddress import ip_address, ip_network

    if entry == "*":
        return True
    if entry.count(":") == 1 or entry.startswith("["):
        entry = entry.removesuffix(f":{port}").strip("[]")
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host.rstrip('.')}".endswith(f".{entry.lstrip('*').strip('.')}")
    try:
        return address in ip_network(entry, strict=False)
    except ValueError:
        return False


HTTP, WEBSOCKET = ("http", "https"), ("ws", "wss")
# Data in the kernel's buffer counts as sent. With a large buffer, a slow link would seem silent.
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
                remedy = (
                    "use a host name that it lists, or give the relay a certificate for this name"
                )
            elif error.verify_code in _OUT_OF_DATE:
                remedy = "renew the certificate, or check this machine's clock"
            cause = error.verify_message.rstrip(".")
            return CertificateError(f"cannot trust the certificate of {self} ({cause}): {remedy}")
        if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
            return ProtocolError(
                f"{self} does not speak TLS: use http://, or start the relay with --tls-cert"
            )
        return error


@lru_cache(maxsize=1)
def _trusting_system(places: object) -> ssl.SSLContext:
    """Cached while OpenSSL's `places` stay the same, as a supervisor makes thousands of clients."""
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
