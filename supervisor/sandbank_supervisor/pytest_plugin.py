"""The `sandbank` fixture: a real relay and a fresh session for testing your own agents.

pytest loads this module in every project that has Sandbank installed, so it imports the relay
only when a test asks for the fixture.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

import sandbank_agent

if TYPE_CHECKING:
    from sandbank_relay import EmbeddedRelay

__all__ = ["Team", "sandbank", "sandbank_relay"]


class Team:
    """One session. An agent is registered when its name is first used."""

    def __init__(self, relay: EmbeddedRelay, cleanup: ExitStack) -> None:
        self.url: str = relay.url
        self.ws_url: str = relay.ws_url
        self.session_id = f"test-{secrets.token_hex(6)}"
        self._cleanup = cleanup
        self._tokens: dict[str | None, str] = {None: secrets.token_hex(16)}
        with self.client(token=relay.admin_token) as admin:
            admin.call("session.create", token=self._tokens[None])
        #: A blocking client that speaks as the orchestrator.
        self.orchestrator = self.client()

    def register(self, *names: str) -> None:
        """Gives each name an inbox, so that mail can be sent to it."""
        for name in names:
            if name not in self._tokens:
                token = secrets.token_hex(16)
                self.orchestrator.call("session.register", name=name, sandboxId=name, token=token)
                self._tokens[name] = token

    def client(self, name: str | None = None, **options: Any) -> sandbank_agent.Client:
        """A blocking client for that agent, or the orchestrator. It is closed after the test."""
        client = sandbank_agent.Client(**{**self._arguments(name), **options})
        return self._cleanup.enter_context(client)

    def connect(self, name: str | None = None, **options: Any) -> sandbank_agent.AsyncClient:
        """An asyncio client for that agent, or the orchestrator, to use in `async with`."""
        return sandbank_agent.connect(**{**self._arguments(name), **options})

    def env(self, name: str) -> dict[str, str]:
        """The SANDBANK_* variables that the agent would find in its sandbox."""
        self.register(name)
        return {
            "SANDBANK_RELAY_URL": self.url,
            "SANDBANK_WS_URL": self.ws_url,
            "SANDBANK_SESSION_ID": self.session_id,
            "SANDBANK_SANDBOX_NAME": name,
            "SANDBANK_AUTH_TOKEN": self._tokens[name],
        }

    def become(self, name: str) -> None:
        """Sets those variables until the test ends, for `connect()` and for child processes."""
        patch = self._cleanup.enter_context(pytest.MonkeyPatch.context())
        for variable, value in self.env(name).items():
            patch.setenv(variable, value)

    def _arguments(self, name: str | None) -> dict[str, Any]:
        if name is not None:
            self.register(name)
        token = self._tokens[name]
        return {"url": self.url, "session_id": self.session_id, "name": name, "token": token}


@pytest.fixture(scope="session")
def sandbank_relay(tmp_path_factory: pytest.TempPathFactory) -> Iterator[EmbeddedRelay]:
    """A relay on a free loopback port with a temporary store, shared by all tests."""
    from pydantic import SecretStr

    from sandbank_relay import EmbeddedRelay, Settings

    home = tmp_path_factory.mktemp("sandbank")
    store, token = f"sqlite:///{home}/relay.db", SecretStr(secrets.token_hex(16))
    settings = Settings(
        host="127.0.0.1",
        port=0,
        home=home,
        store=store,
        admin_token=token,
        tls_cert=None,
        tls_key=None,
    )
    with EmbeddedRelay(settings) as relay:
        yield relay


@pytest.fixture
def sandbank(sandbank_relay: EmbeddedRelay) -> Iterator[Team]:
    """A session of this test's own on a real relay."""
    with ExitStack() as cleanup:
        yield Team(sandbank_relay, cleanup)
