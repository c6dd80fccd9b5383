"""Finds Claude Code, and checks that it can reach its model with a key or the user's login."""

import asyncio
import importlib.util
import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from sandbank_agent.extras import install_command

from ...errors import SupervisorError
from ...sandboxes import Provider, Sandbox
from ...sandboxes.host import HostProvider
from ...sandboxes.local import INHERITED, LocalProvider
from ...specs.tools import RELAY_TOOLS
from ..access import first_key_set, read_secret

KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
FOR_A_LOGIN = (
    *("ANTHROPIC_BASE_URL", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_TOKEN"),
    *("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "NODE_EXTRA_CA_CERTS"),
)
QUIET = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
LOGIN_TIMEOUT = 60
HAS_MCP = """python3 -c 'import importlib.util as u; raise SystemExit(not u.find_spec("mcp"))'"""


def program() -> Path:
    """The Claude Code in the SDK's package. A sandbox on this machine sees it at the same path."""
    sdk = importlib.util.find_spec("claude_agent_sdk")
    if not (sdk and sdk.origin):
        raise SupervisorError(f"Claude Code needs the extra `claude`: {install_command('claude')}")
    if not (path := Path(sdk.origin).with_name("_bundled") / "claude").is_file():
        raise SupervisorError(
            f"Claude Code is missing from {path}. Reinstall claude-agent-sdk from a wheel"
        )
    return path


async def program_in(sandbox: Sandbox, env: Mapping[str, str], tools: Iterable[str]) -> str:
    """The program to start. In a container or a cloud, the sandbox must have its own."""
    if isinstance(sandbox.provider, HostProvider):
        return str(program())
    needs = {"command -v claude": "the program `claude`"}
    if set(tools).intersection(RELAY_TOOLS):
        needs[HAS_MCP] = "the Python package `mcp` for the relay tools"
    for line, need in needs.items():
        if (await sandbox.exec(line, env=env)).exit_code:
            raise SupervisorError(
                f"Claude Code on {sandbox.provider.name} needs {need}: "
                "put it in the `image`, or install it in `setup`"
            )
    return "claude"


async def check_access(provider: Provider, env: Mapping[str, str]) -> None:
    """Raise a SupervisorError that says what to install or set. `env` is the agent's own."""
    claude = program()
    if name := first_key_set(KEYS, ()):
        read_secret(name)
    elif "claude-code" in provider.logins:
        return
    elif not isinstance(provider, LocalProvider):
        raise SupervisorError(
            f"Claude Code needs an API key: set {KEYS[0]}. The key stays outside the sandbox. "
            "Your own login works only with the providers `local` and `sbx`"
        )
    elif not await asyncio.to_thread(_is_logged_in, claude, env):
        raise SupervisorError(
            f"Claude Code is not logged in: run `{claude} auth login`, or set {KEYS[0]}"
        )


def login_variables(provider: Provider) -> dict[str, str]:
    """The variables that Claude Code needs to reach its model without a key."""
    return _set(*FOR_A_LOGIN) if isinstance(provider, LocalProvider) else {}


def _set(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _is_logged_in(claude: Path, env: Mapping[str, str]) -> bool:
    try:
        status = subprocess.run(
            [claude, "auth", "status"],
            env={**_set("PATH", *INHERITED, *FOR_A_LOGIN), **QUIET, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=LOGIN_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SupervisorError(f"`claude auth status` failed: {error}") from error
    return status.returncode == 0
