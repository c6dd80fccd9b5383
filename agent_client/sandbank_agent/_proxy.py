"""Which proxy the environment names for a host, and a tunnel through it."""

from __future__ import annotations

import http.client
import os
from binascii import b2a_base64
from urllib.parse import unquote_to_bytes, urlsplit

from .errors import ConfigError, ProxyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

#: Statuses after which trying again may help.
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
LOGIN_STATUSES = {401, 407}


class Proxy:
    """An HTTP proxy. Its user and password stand in `headers` alone."""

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
        if response.status in PASSING_STATUSES:
            raise ConnectionError(f"the proxy answered with status {response.status}")
        if response.status // 100 != 2:
            raise self.refusal(target, response.status)

    def refusal(self, target: str, status: int) -> ProxyError:
        remedy = "have it allow that host and port"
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
    """Its spelling and its value. Lower case goes first, even if it is empty."""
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
