"""The gateway: how a sandbox that has no network reaches the few things that it may.

The keeper opens a port on the sandbox's loopback and hands the listening socket to the supervisor,
which serves it with a handler from this package:

    ports       accepts connections, and copies bytes between two of them
    http        reads requests with h11, and forwards them
    upstream    leads a port to one fixed HTTP server, such as the relay or a model's API
    requests    limits such a port to some methods and paths
    key         puts a real API key in place of the substitute that the sandbox holds
    allowlist   says which hosts and ports the list form of `network` allows
    proxy       is the HTTP proxy that leads to those hosts
"""

from .allowlist import AllowList
from .http import Refusal, Refused
from .key import Key
from .ports import Connect, Handler, Stream, pipe_to, serve
from .upstream import Upstream, url_inside

__all__ = [
    "AllowList",
    "Connect",
    "Handler",
    "Key",
    "Refusal",
    "Refused",
    "Stream",
    "Upstream",
    "pipe_to",
    "serve",
    "url_inside",
]
