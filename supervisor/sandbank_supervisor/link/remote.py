"""A relay that someone else runs: where it is, and whether it will have us."""

import contextlib
import os
from pathlib import Path

from sandbank_agent import SandbankError, Unauthorized, connect
from sandbank_agent.transport.route import HTTP, Route
from sandbank_relay.web.headers import is_loopback

from ..disk import read_regular_file
from ..errors import SupervisorError
from .link import Address

PATIENCE = 6.0
"""Seconds for the first answer. A mistyped address is likelier than a restart."""


def address_of(url: str, admin_token: str | None, home: Path) -> Address:
    """Raises ValueError for a URL that cannot be a relay's, and if there is no token."""
    route = Route(url, schemes=HTTP)
    token = (admin_token or os.environ.get("SANDBANK_ADMIN_TOKEN", "")).strip()
    if not token and is_loopback(route.host):
        with contextlib.suppress(OSError):  # What a plain `sandbank serve` has made.
            token = read_regular_file(home / "admin-token", 4096).decode("utf-8-sig").strip()
    base = route.url.removesuffix("/rpc")
    if not token:
        raise ValueError(f"the relay at {base} needs its admin token: set SANDBANK_ADMIN_TOKEN")
    return Address(base, base.replace("http", "ws", 1), token)


async def check(address: Address) -> None:
    """Try the address and the token with a call that leaves nothing on the relay."""
    try:
        async with connect(
            url=address.url,
            session_id="check",
            token=address.admin_token,
            transport="http",
            retry_for=PATIENCE,
        ) as client:
            await client.call("ops.sessions", after="\U0010ffff")
    except Unauthorized as error:
        raise SupervisorError(
            f"the relay at {address.url} refused the admin token. SANDBANK_ADMIN_TOKEN must be "
            f"the one that it was started with ({error})"
        ) from error
    except SandbankError as error:
        raise SupervisorError(f"cannot use the relay at {address.url}: {error}") from error
