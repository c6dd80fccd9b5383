"""`sandbank serve` with a certificate, and the client's trust in it."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from sandbank_agent import (
    CertificateError,
    Client,
    ConfigError,
    ProtocolError,
    TooLarge,
    Unavailable,
    connect,
)
from sandbank_relay import EmbeddedRelay, Settings, StartupError
from sandbank_supervisor import Session
from support.relay import SANDBANK, RelayProcess, clean_environment, until
from support.tls import Authority

WHO = {"session_id": "s", "token": "t" * 16}


def serving(home, cert, key=None):
    return EmbeddedRelay(Settings(port=0, home=home, tls_cert=cert, tls_key=key))


async def test_calls_of_every_size_travel_over_tls(secure, transport):
    async with connect(**secure, transport=transport) as agent:
        payloads = ["x" * 5_000_000, *range(300)]
        await asyncio.gather(*(agent.send("a", "t", payload) for payload in payloads))
        assert [m.payload for m in await agent.recv(limit=1000)] == payloads
        with pytest.raises(TimeoutError):  # leaves a poll to hang up on
            await asyncio.wait_for(agent.recv(wait=10), 0.05)
        assert agent.transport == transport


@pytest.mark.parametrize("variable", ["SANDBANK_CA_FILE", "SSL_CERT_FILE"])
def test_the_environment_can_name_the_authority(secure, monkeypatch, variable):
    monkeypatch.setenv(variable, str(secure.pop("ca_file")))
    with Client(**secure) as agent:
        assert agent.agents()
        assert agent.transport == "websocket"


def test_the_command_line_verifies_too(secure_env):
    command = [sys.executable, "-m", "sandbank_agent", "send", "a", "t"]
    assert subprocess.check_output(command, env=secure_env) == b"OK\n"
    del secure_env["SANDBANK_CA_FILE"]
    refused = subprocess.run(command, env=secure_env, capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "set SANDBANK_CA_FILE" in refused.stderr


@pytest.mark.parametrize(
    ("options", "trusted", "remedy"),
    [
        ({}, False, "set SANDBANK_CA_FILE"),
        ({"names": ["other.test"]}, True, "use a host name that it lists"),
        ({"not_after": datetime(2020, 1, 1, tzinfo=UTC)}, True, "expired.*renew the certificate"),
    ],
)
def test_a_bad_certificate_is_not_retried(secure, tmp_path, options, trusted, remedy):
    bad = Authority(tmp_path, **options)
    if trusted:
        bad.ca_file.write_bytes(bad.ca_file.read_bytes() + secure["ca_file"].read_bytes())
        secure["ca_file"] = bad.ca_file
    with serving(tmp_path, bad.cert_file, bad.key_file) as relay:
        for wrong in ({"url": relay.url}, {"ws_url": relay.ws_url, "transport": "websocket"}):
            agent = Client(**{**secure, **wrong}, retry_for=float("inf"))
            with agent, pytest.raises(CertificateError, match=remedy):
                agent.agents()


def test_the_wrong_scheme_is_explained(secure, sandbank):
    with pytest.raises(ProtocolError, match="does not speak TLS: use http://"):
        sandbank.client(url=sandbank.url.replace("http", "https")).agents()
    with pytest.raises(Unavailable, match="needs an https:// URL"):
        sandbank.client(url=secure["url"].replace("https", "http"), retry_for=0).agents()
    with pytest.raises(ConfigError, match="unencrypted"):
        Client(**secure, ws_url=sandbank.ws_url)


def test_an_unusable_ca_file_is_named(authority, tmp_path):
    for file, cause in ((tmp_path / "no.pem", "No such file"), (authority.key_file, "it holds no")):
        with pytest.raises(ConfigError, match=f"{file}: {cause}"):
            Client("https://127.0.0.1", ca_file=file)


def test_files_as_people_save_them(authority, tmp_path):
    def saved(name, *files):
        text = b"".join(file.read_bytes() for file in files)
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
        return tmp_path / name

    with (
        serving(tmp_path, saved("both.pem", authority.cert_file, authority.key_file)) as relay,
        Client(relay.url, **WHO, ca_file=saved("trusted.pem", authority.ca_file)) as boss,
    ):
        assert boss.call("session.create")["ok"]


def test_the_relay_says_what_is_wrong_with_its_files(authority, tmp_path):
    cert, key = authority.cert_file, authority.key_file
    locked, cut = tmp_path / "locked.pem", tmp_path / "cut.pem"
    locked.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"secret"),
        )
    )
    cut.write_bytes(cert.read_bytes()[:200])
    for files, problem in [
        ((tmp_path / "no.pem", key), "Cannot read the TLS certificate .*no.pem.*--tls-cert"),
        ((cert, tmp_path / "no.pem"), "Cannot read the TLS private key .*no.pem.*--tls-key"),
        ((None, key), "needs its certificate"),
        ((cert, None), "cert.pem holds no private key"),
        ((key, cert), "key.pem holds no certificate"),
        ((cert, Authority(tmp_path / "ec").key_file), "does not belong"),
        ((cert, Authority(tmp_path / "rsa", key_type=trustme.KeyType.RSA).key_file), "not belong"),
        ((cert, locked), "has a passphrase"),
        ((cut, key), "damaged"),
    ]:
        with pytest.raises(StartupError, match=problem):
            serving(tmp_path, *files).start()


def test_serve_takes_the_files_as_options(authority, tmp_path):
    files = ["--tls-cert", authority.cert_file, "--tls-key", Authority(tmp_path).key_file]
    env = clean_environment(SANDBANK_HOME=str(tmp_path))
    command = [SANDBANK, "serve", "--port", "0", *files]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "does not belong" in " ".join(done.stderr.split())


def test_limits_and_sigterm_hold_under_tls(authority, tmp_path):
    with RelayProcess(
        tmp_path, tls=authority, patient=True, SANDBANK_MAX_REQUEST_BYTES="65536"
    ) as relay:
        options = {**WHO, "ca_file": authority.ca_file}
        with (
            Client(relay.url, **options, transport="http") as http,
            Client(relay.url, **options, transport="websocket") as ws,
        ):
            http.call("session.register", name="a", sandboxId="a")
            for client in (http, ws):
                for size in (99_999, 2**22):
                    with pytest.raises(TooLarge):
                        client.send("a", "t", "x" * size)
            poll = ws._inner._driver.start("message.recv", {"wait": 60_000})
            ws.agents()  # The poll leaves with this call at the latest, and so before the next.
            assert ws.agents() == http.agents()
            assert relay.stop() == 0
            until(lambda: poll.done)
            assert poll.result() == {"messages": []}
        assert f"Listening on {relay.url}" in relay.log.read_text()
        assert "Traceback" not in relay.log.read_text()


async def test_a_sessions_own_relay_ignores_the_variables_meant_for_serve(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBANK_HOME", str(tmp_path))
    monkeypatch.setenv("SANDBANK_TLS_CERT", str(tmp_path / "no.pem"))
    async with Session(providers=["local"]) as session:
        assert await session.context.keys() == []
