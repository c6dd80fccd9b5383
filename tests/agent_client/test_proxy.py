"""HTTPS_PROXY, HTTP_PROXY and NO_PROXY, against tinyproxy."""

import os
import subprocess
import sys
import traceback

import pytest

from sandbank_agent import Client, ConfigError, ProxyError, SandbankError, Unavailable
from sandbank_agent.transport.route import Route
from support.relay import free_port
from support.tls import ForwardProxy

LOGIN = "BasicAuth ann open-sesame"


@pytest.fixture
def proxy(tmp_path):
    with ForwardProxy(tmp_path, LOGIN) as proxy:
        proxy.with_login = f"http://ann:open%2Dsesame@127.0.0.1:{proxy.port}"
        yield proxy


@pytest.fixture
def plain_url(sandbank):
    """The relay, under a spelling of loopback that the client takes for another host's name."""
    return sandbank.url.replace("127.0.0.1", "127.1")


def round_trip(agent):
    with agent:
        agent.send("a", "t", "x" * 100_000)
        assert len(agent.recv(wait=5)[0].payload) == 100_000
        return agent.transport


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
def test_tls_goes_through_a_tunnel(secure, proxy, monkeypatch, variable, transport):
    monkeypatch.setenv(variable, proxy.with_login)
    assert round_trip(Client(**secure, transport=transport)) == transport
    tunnel = f"CONNECT {secure['url'].removeprefix('https://')} HTTP/1.1"
    assert proxy.requests() == [tunnel] * (2 if transport == "websocket" else 1)


def test_plain_http_is_forwarded_and_its_socket_tunnelled(sandbank, plain_url, proxy, monkeypatch):
    sandbank.register("a")
    monkeypatch.setenv("HTTP_PROXY", proxy.with_login)
    assert round_trip(sandbank.client("a", url=plain_url)) == "websocket"
    assert [request.split()[0] for request in proxy.requests()] == ["POST", "CONNECT"]


def test_a_proxy_that_opens_no_tunnel(sandbank, secure, plain_url, tmp_path, monkeypatch):
    with ForwardProxy(tmp_path, "ConnectPort 443") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("https_proxy", proxy.url)
        assert round_trip(sandbank.client("a", url=plain_url)) == "http"
        with Client(**secure) as agent, pytest.raises(ProxyError, match=r"403.*NO_PROXY"):
            agent.agents()


def test_the_command_line_uses_it_unless_told_not_to(secure_env, proxy):
    command = [sys.executable, "-m", "sandbank_agent", "send", "a", "t"]
    for extra in ({}, {"NO_PROXY": "127.0.0.1"}):
        env = {**secure_env, "HTTPS_PROXY": proxy.with_login, **extra}
        assert subprocess.check_output(command, env=env) == b"OK\n"
        assert len(proxy.requests()) == 1


def test_no_error_shows_the_login(secure, plain_url, proxy, monkeypatch):
    here, nowhere = f"127.0.0.1:{proxy.port}", f"127.0.0.1:{free_port()}"
    for value, kind, words in [
        (f"http://{here}", ProxyError, "407: give the right login"),
        (f"http://bobby:hunter2@{here}", ProxyError, "give the right login"),
        (f"bobby:12/#@hunter2@{here}", ProxyError, "give the right login"),
        (f"http://bobby:hunter2@{nowhere}", Unavailable, "through the proxy in HTTP"),
        (f"socks5://bobby:hunter2@{here}", ConfigError, "SOCKS"),
        ("http://bobby:hunter2", ConfigError, "_PROXY must be like"),
    ]:
        monkeypatch.setenv("HTTPS_PROXY", value)
        monkeypatch.setenv("HTTP_PROXY", value)
        for url in (secure["url"], plain_url):
            options = {**secure, "url": url, "retry_for": 0}
            with pytest.raises(SandbankError, match=words) as raised, Client(**options) as agent:
                agent.agents()
            shown = "".join(traceback.format_exception(raised.value))
            assert raised.type is kind
            assert "bobby" not in shown
            assert "hunter2" not in shown


def test_a_relay_that_is_down_behind_the_proxy_is_tried_again(proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.with_login)
    agent = Client(f"https://127.0.0.1:{free_port()}", retry_for=0.2)
    with agent, pytest.raises(Unavailable, match=r"\d attempts.*proxy answered with status 50"):
        agent.agents()


@pytest.mark.parametrize(
    ("url", "variables", "proxied"),
    [
        ("https://relay.test", {}, True),
        ("https://relay.test", {"https_proxy": ""}, False),
        ("https://relay.test", {"NO_PROXY": "*"}, False),
        ("https://relay.test", {"no_proxy": "other.test, RELAY.test"}, False),
        ("https://relay.test", {"no_proxy": "other.test", "NO_PROXY": "relay.test"}, True),
        ("wss://a.relay.test", {"NO_PROXY": "relay.test"}, False),
        ("wss://a.relay.test", {"NO_PROXY": ".relay.test"}, False),
        ("wss://a.relay.test", {"NO_PROXY": "*.relay.test"}, False),
        ("https://myrelay.test", {"NO_PROXY": "relay.test,,."}, True),
        ("https://relay.test", {"NO_PROXY": "relay.test:443"}, False),
        ("https://relay.test:4000", {"NO_PROXY": "relay.test:443"}, True),
        ("https://192.0.2.7", {"NO_PROXY": "192.0.2.0/24"}, False),
        ("https://192.0.2.7", {"NO_PROXY": "2.7,198.51.100.0/24,::1"}, True),
        ("https://[::1]:4000", {"NO_PROXY": "[::1]:4000"}, False),
        ("http://relay.test", {}, True),
        ("http://relay.test", {"REQUEST_METHOD": "GET"}, False),
        ("http://127.0.0.1:4000", {"HTTP_PROXY": "socks5://unusable"}, False),
        ("ws://localhost:4000", {}, False),
        ("http://[::1]:4000", {}, False),
    ],
)
def test_which_hosts_are_proxied(monkeypatch, url, variables, proxied):
    both = {"HTTP_PROXY": "proxy.test:3128", "HTTPS_PROXY": "proxy.test:3128"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {**both, **variables})
        assert (Route(url).proxy is not None) == proxied
