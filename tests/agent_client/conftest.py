import os
import secrets

import pytest

from sandbank_agent import Client
from sandbank_agent.transport import config
from sandbank_relay import EmbeddedRelay, Settings
from support.relay import clean_environment
from support.tls import Authority


@pytest.fixture(autouse=True)
def without_this_machines_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def a_pause_is_no_silence(monkeypatch):
    """With a short `retry_for`, a client would give up on a relay that is held up for a second."""
    monkeypatch.setattr(config, "MIN_SILENCE", config.MAX_SILENCE)


@pytest.fixture(params=["http", "websocket"])
def transport(request):
    return request.param


@pytest.fixture
def lead(sandbank):
    """A blocking client, whose team also has a `worker`."""
    sandbank.register("worker")
    return sandbank.client("lead")


@pytest.fixture
def pending(sandbank):
    """Counts what the worker has not acknowledged."""
    return lambda: {a.name: a.pending for a in sandbank.orchestrator.agents()}["worker"]


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def secure_relay(authority, tmp_path_factory):
    files = {"tls_cert": authority.cert_file, "tls_key": authority.key_file}
    with EmbeddedRelay(Settings(port=0, home=tmp_path_factory.mktemp("tls"), **files)) as relay:
        yield relay


@pytest.fixture
def secure(secure_relay, authority):
    """The arguments of a client for the agent `a`, on a relay that serves TLS."""
    session = {"session_id": secrets.token_hex(6), "token": secrets.token_hex(16)}
    options = {"url": secure_relay.url, "ca_file": authority.ca_file, **session}
    with Client(**options) as boss:
        boss.call("session.register", name="a", sandboxId="a")
    return {**options, "name": "a"}


@pytest.fixture
def secure_env(secure):
    """The same, as an environment."""
    return clean_environment(
        SANDBANK_RELAY_URL=secure["url"],
        SANDBANK_SESSION_ID=secure["session_id"],
        SANDBANK_SANDBOX_NAME=secure["name"],
        SANDBANK_AUTH_TOKEN=secure["token"],
        SANDBANK_CA_FILE=str(secure["ca_file"]),
    )
