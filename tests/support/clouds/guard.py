"""Keeps an SDK under test from going anywhere but loopback."""

import contextlib
import ipaddress
import socket
import sys

import pytest

_refused = []
"""One list for each guard that is up."""


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("localhost", "", None)


def _audit(event, args):
    if not _refused:
        return
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if not is_loopback(host):
        _refused[-1].append(host)
        raise PermissionError(f"a test may reach only loopback, not {host}")


sys.addaudithook(_audit)


@contextlib.contextmanager
def loopback_only(env=None):
    """Set `env`, refuse each look-up and connection beyond loopback, and fail if one was tried.

    Native HTTP clients get past Python's sockets, so they are given a proxy that refuses all.
    """
    with pytest.MonkeyPatch.context() as patch, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        proxies = {f"{kind}_proxy": proxy for kind in ("http", "https", "all")}
        for name, value in {**proxies, "no_proxy": "127.0.0.1,localhost"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        _refused.append([])
        try:
            yield
        finally:
            tried = _refused.pop()
    assert not tried, f"connections beyond loopback were tried: {tried}"
