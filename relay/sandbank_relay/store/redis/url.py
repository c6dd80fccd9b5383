"""The store's URL, and the connections that it describes."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio.connection import Connection, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ...settings import StartupError

_REDIS_PORT, _SENTINEL_PORT = 6379, 26379
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_CREDENTIALS = ("sentinel_username", "sentinel_password")
_EXPECTED_FORM = (
    "The store's URL must look like redis://USER:PASSWORD@HOST:6379/0 or "
    "redis+sentinel://USER:PASSWORD@HOST:26379,HOST:26379/NAME/0, with rediss for TLS. "
    "Percent-encode any of /?#@%[] in the password."
)
_URL = re.compile(
    r"(?P<scheme>rediss?(?P<sentinel>\+sentinel)?)://"
    r"(?:(?P<username>[^/?#:]*)(?::(?P<password>[^/?#\[\]]*))?@)?"
    r"(?P<hosts>[^/?#@]+)"
    r"(?(sentinel)/(?P<service>[^/?#@]+))"
    r"(?:/(?P<database>[0-9]*))?"
    r"(?:\?(?P<query>[^#@]*))?",
    re.IGNORECASE,
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RedisUrl:
    """A parsed URL. No error message repeats any of it, because any part may be a password."""

    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url.strip())):
            raise StartupError(_EXPECTED_FORM)
        scheme, is_sentinel = parts["scheme"].lower(), bool(parts["sentinel"])
        self._uses_tls = scheme.startswith("rediss")
        self._query = _parse_query(parts["query"] or "", self._uses_tls, is_sentinel)
        self._credentials = {
            name: unquote(parts[name]) for name in ("username", "password") if parts[name]
        }
        self.addresses = _parse_addresses(parts["hosts"], is_sentinel)
        """The Sentinels if there is a `service`, and otherwise one Redis server."""
        self.service = unquote(parts["service"]) if is_sentinel else None
        """The name under which the Sentinels know the primary."""
        self.database = int(parts["database"] or 0)
        path = f"{parts['service']}/{self.database}" if is_sentinel else self.database
        self.location = f"{scheme}://{parts['hosts']}/{path}"
        """The URL without credentials and options, which is safe to log."""

    def connection(self, address: Address) -> Connection:
        """A connection that opens when it is first used, and has no timeout of its own."""
        kind = SSLConnection if self._uses_tls else Connection
        options: dict[str, Any] = self._common_options() | self._credentials
        return kind(**address._asdict(), db=self.database, socket_timeout=None, **options)

    def cluster_options(self) -> dict[str, Any]:
        """The arguments for redis-py's `RedisCluster`."""
        return self._common_options() | self._credentials | {"ssl": self._uses_tls}

    def sentinel_options(self) -> dict[str, Any]:
        """The arguments for redis-py's connections to the Sentinels."""
        credentials = {
            name.removeprefix("sentinel_"): self._query.get(name) for name in _SENTINEL_CREDENTIALS
        }
        return self._common_options() | credentials | {"ssl": self._uses_tls}

    def _common_options(self) -> dict[str, Any]:
        files = {name: path for name, path in self._query.items() if name in _TLS_FILES}
        return {"protocol": 2, "retry": Retry(NoBackoff(), 0), **files}


def _parse_addresses(hosts: str, is_sentinel: bool) -> list[Address]:
    default_port = _SENTINEL_PORT if is_sentinel else _REDIS_PORT
    try:
        parsed = [urlsplit(f"//{host}") for host in hosts.split(",")]
        addresses = [Address(item.hostname or "", item.port or default_port) for item in parsed]
    except ValueError:
        raise StartupError(_EXPECTED_FORM) from None
    if not all(address.host for address in addresses):
        raise StartupError(_EXPECTED_FORM)
    if len(addresses) > 1 and not is_sentinel:
        raise StartupError(
            "Only a redis+sentinel:// URL lists several hosts. For Redis Cluster, name any one of "
            "its servers, and the relay finds the others."
        )
    return addresses


def _parse_query(query: str, uses_tls: bool, is_sentinel: bool) -> dict[str, str]:
    options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    allowed = (_TLS_FILES if uses_tls else ()) + (_SENTINEL_CREDENTIALS if is_sentinel else ())
    if any(name not in allowed for name in options):
        raise StartupError(
            f"The store's URL takes no options but {', '.join(_TLS_FILES)} (only with rediss://) "
            f"and {', '.join(_SENTINEL_CREDENTIALS)} (only with redis+sentinel://). User, password "
            "and database go in as USER:PASSWORD@HOST:6379/0."
        )
    for name in _TLS_FILES:
        if name in options and not os.access(options[name], os.R_OK):
            raise StartupError(f"Cannot read the file that {name} names in the store's URL.")
    return options
