"""The list form of `network`: which hosts and ports a sandbox may reach."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

MAX_ENTRIES = 1000
WEB_PORTS = (80, 443)
"""The ports of an entry that names no port."""
FIRST_UNPRIVILEGED_PORT = 1024

Address = IPv4Address | IPv6Address

_ENTRY = re.compile(
    r"(?P<wildcard>\*\.)?(?P<host>\[[^\]]+\]|[^:\[\]]+)(:(?P<port>[0-9]{1,5}))?", re.ASCII
)
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.){0,126}[a-z][a-z0-9_-]{0,62}")
_NAT64 = IPv6Network("64:ff9b::/96")
_FORMS = '"example.com", "*.example.com", "example.com:8443" or "127.0.0.1:5432"'


@dataclass(frozen=True)
class Entry:
    """One entry of the list."""

    host: str
    """A name or an address as `normalize_host` writes it, or `*.` and a name."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Entry":
        if "://" in text or "/" in text or "@" in text:  # Not repeated: a URL may have a password.
            raise ValueError(f"expected a host without a scheme or a path, such as {_FORMS}")
        if text.strip() == "*":
            raise ValueError("to allow every host, write `network = true`")
        parts = _ENTRY.fullmatch(text.strip())
        if not parts or not (host := normalize_host(parts["host"])):
            raise ValueError(f"expected a host such as {_FORMS}, not {text[:100]!r}")
        port = None if parts["port"] is None else int(parts["port"])
        if port is not None and not 0 < port < 1 << 16:
            raise ValueError(f"a port is from 1 to 65535, not {port}")
        if address := as_address(host):
            if parts["wildcard"] or address.is_unspecified:
                raise ValueError(f"expected a host such as {_FORMS}, not {text!r}")
            if address.is_loopback and port is None:
                raise ValueError(f'a loopback address needs a port, as in "{cls(host, 5432)}"')
        return cls((parts["wildcard"] or "") + host, port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def ports(self) -> tuple[int, ...]:
        return WEB_PORTS if self.port is None else (self.port,)

    @property
    def is_loopback(self) -> bool:
        address = as_address(self.host)
        return address is not None and address.is_loopback

    def allows(self, host: str, port: int) -> bool:
        if port not in self.ports:
            return False
        return host.endswith(self.host[1:]) if self.host.startswith("*") else host == self.host


class AllowList:
    """Raises ValueError for a list that cannot work."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(dict.fromkeys(map(Entry.parse, entries)))
        if len(self.entries) > MAX_ENTRIES:
            raise ValueError(f"the list can have at most {MAX_ENTRIES:,} hosts")
        names = [entry for entry in self.entries if not as_address(entry.host)]
        for entry in self.entries:
            port = entry.ports[0]
            if entry.host == "localhost" and not self.allows("127.0.0.1", port):
                raise ValueError(f'write "127.0.0.1:{port}" for a server on this machine')
            is_privileged = entry.is_loopback and port < FIRST_UNPRIVILEGED_PORT
            if is_privileged and not any(port in name.ports for name in names):
                raise ValueError(
                    f"{entry} cannot appear on a sandbox's loopback, because its port is below "
                    f"{FIRST_UNPRIVILEGED_PORT}. Also list a name that resolves to it, and use that"
                )

    def allows(self, host: str, port: int) -> bool:
        """`host` is as `normalize_host` writes it."""
        return any(entry.allows(host, port) for entry in self.entries)

    def objection(self, host: str, port: int) -> str | None:
        """Why this destination is refused, and how to allow it. None if it is allowed."""
        if self.allows(host, port):
            return None
        entry = entry_for(host, port)
        return f'{entry} is not allowed. To allow it, add "{entry}" to `network`'

    def includes(self, entry: Entry) -> bool:
        """Whether this list allows everything that `entry` does."""
        return all(self.allows(entry.host, port) for port in entry.ports)

    def allows_resolved(self, address: str, port: int) -> bool:
        """Whether a listed name may lead to this address."""
        return is_public(ip_address(address)) or self.allows(address, port)

    @property
    def loopback_servers(self) -> list[tuple[str, int]]:
        """The host's servers that appear on the sandbox's own loopback, at the same address."""
        return [
            (entry.host, entry.port)
            for entry in self.entries
            if entry.is_loopback and entry.port and entry.port >= FIRST_UNPRIVILEGED_PORT
        ]


def entry_for(host: str, port: int) -> Entry:
    """The shortest entry that would allow this destination."""
    return Entry(host, None if port in WEB_PORTS and not Entry(host).is_loopback else port)


def normalize_host(host: str) -> str | None:
    """The one spelling of a name or an address, or None if `host` is neither."""
    if address := as_address(host.removeprefix("[").removesuffix("]")):
        return str(getattr(address, "ipv4_mapped", None) or address)
    try:
        name = host.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        return None
    # A name's last part starts with a letter, which rules out addresses such as `0x7f.1`.
    return name if _NAME.fullmatch(name) else None


def as_address(host: str) -> Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def is_public(address: Address) -> bool:
    """False for loopback, private, link-local and other special addresses."""
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
