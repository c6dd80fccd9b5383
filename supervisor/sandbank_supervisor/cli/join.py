"""`sandbank join`."""

import json
import os
import shlex
import shutil
import sysconfig
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from sandbank_agent import Conflict

from ..errors import SupervisorError
from .terminal import complain
from .watch.common import Relay, SessionId, found, plain_endings

if TYPE_CHECKING:
    from sandbank_agent import Client

_JOINED = "joined"
"""The `sandboxId` of an agent that no supervisor started."""


class Format(StrEnum):
    SH = "sh"
    JSON = "json"
    MCP = "mcp"
    CLAUDE = "claude"


def join(
    session: SessionId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new agent's name.")],
    format: Annotated[
        Format,
        typer.Option(
            case_sensitive=False,
            metavar="sh|json|mcp|claude",
            help="Print variables (sh, json), an MCP configuration (mcp), "
            "or settings for Claude Code (claude).",
        ),
    ] = Format.SH,
    lost_after: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="Fail the agent, and free its locks and jobs, if it makes no call and has no "
            "open socket for this long. The time starts now.",
        ),
    ] = 300,
    command: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="The path at which the agent can run sandbank-agent.",
            show_default="the bare name, or the full path here if it is not on PATH",
        ),
    ] = None,
    create: Annotated[
        bool, typer.Option("--create", help="Create SESSION if the relay does not have it.")
    ] = False,
    again: Annotated[
        bool,
        typer.Option(
            "--again",
            help="Replace the agent that already joined as NAME, and revoke its token. "
            "If that agent has not ended, the new agent keeps its inbox and its --lost-after.",
        ),
    ] = False,
    relay: Relay = None,
) -> None:
    """Register an agent that you start yourself.

    Prints the settings that the agent needs to connect, including its token.
    """
    from ..session.link import new_token
    from ..specs.base import NAME_RULE, is_name

    with plain_endings():
        if not is_name(name):
            raise SupervisorError(f"{name!r} cannot be an agent's name. A name has {NAME_RULE}.")
        if create:
            _create(session, relay)
    with found(session, relay) as place:
        if not place.live:
            raise SupervisorError(f"Session {place.id} has ended, so nobody can join it.")
        token = new_token()
        with place.opened() as (client, access):
            _register(client, name, token, lost_after, again)
        variables = _variables(access.url, place.id, name, token)
        typer.echo(_printed(format, variables, command or _client_command()))
        complain(
            f"{name} joined {place.id}. "
            f"The agent fails if it does not contact the relay for {lost_after} s."
        )


def _create(session: str, relay: str | None) -> None:
    from sandbank_relay.home import default_home

    from .watch.access import local_access, relay_access
    from .watch.relays import local_relays

    if relay is not None:
        access = relay_access(relay)
    elif len(running := local_relays(default_home())) == 1:
        access = local_access(running[0])
    else:
        raise SupervisorError(
            f"--create needs one local `sandbank serve`, and {len(running)} are running. "
            "Start one, or choose a relay with --relay URL."
        )
    with access.client(session) as client, suppress(Conflict):
        client.call("session.create")


def _register(client: "Client", name: str, token: str, lost_after: int, again: bool) -> None:
    if known := next((agent for agent in client.agents() if agent.name == name), None):
        if known.sandbox_id != _JOINED:
            raise SupervisorError(
                f"The session already has an agent named {name!r}. Choose another name."
            )
        if not again:
            raise SupervisorError(
                f"{name!r} has already joined. Choose another name, "
                "or replace that agent with --again."
            )
        if known.state == "running":
            client.call("sandbox.restart", name=name, token=token)
            return
        client.call("session.unregister", name=name)
    client.call(
        "session.register", name=name, sandboxId=_JOINED, token=token, lostAfter=lost_after * 1000
    )


def _variables(url: str, session: str, name: str, token: str) -> dict[str, str]:
    variables = {
        "SANDBANK_RELAY_URL": url,
        "SANDBANK_WS_URL": url.replace("http", "ws", 1),
        "SANDBANK_SESSION_ID": session,
        "SANDBANK_SANDBOX_NAME": name,
        "SANDBANK_AUTH_TOKEN": token,
    }
    if authority := os.environ.get("SANDBANK_CA_FILE"):
        variables["SANDBANK_CA_FILE"] = os.path.abspath(authority)
    return variables


def _client_command() -> str:
    """Prefers the bare name, which works on other machines too, if that name is on PATH."""
    name = "sandbank-agent"
    beside_us = shutil.which(name, path=sysconfig.get_path("scripts"))
    return name if shutil.which(name) else beside_us or name


def _printed(format: Format, variables: dict[str, str], command: str) -> str:
    from sandbank_agent.cli.hook import hook_settings

    if format is Format.SH:
        return "\n".join(f"export {key}={shlex.quote(value)}" for key, value in variables.items())
    servers = {"mcpServers": {"sandbank": {"command": command, "args": ["mcp"], "env": variables}}}
    claude = {
        **servers,
        "env": variables,
        "permissions": {"allow": ["mcp__sandbank"]},
        "hooks": hook_settings(shlex.join([command, "hook"])),
    }
    documents = {Format.JSON: variables, Format.MCP: servers, Format.CLAUDE: claude}
    return json.dumps(documents[format], indent=2)
