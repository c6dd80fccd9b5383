"""`network` as a list of hosts, with real programs in a real sandbox."""

import asyncio
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbank_supervisor.sandboxes import Mount, UnsupportedOption, provider_named
from sandbank_supervisor.sandboxes.gateway import proxy
from sandbank_supervisor.sandboxes.gateway.ports import pipe
from support.programs import require
from support.registry import (
    PACKAGE,
    Registry,
    add_npm_package,
    add_repository,
    add_wheel,
    check_only_the_index_is_reached,
    resolve_names,
)
from support.tls import Authority, ForwardProxy

NAME = "packages.test"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One folder, served with and without TLS."""
    folder = tmp_path_factory.mktemp("site")
    authority = Authority(tmp_path_factory.mktemp("ca"), [NAME, "localhost"])
    with Registry(folder, authority) as secure, Registry(folder) as plain:
        url = f"https://{NAME}:{secure.port}"
        add_wheel(folder)
        add_npm_package(folder, url)
        add_repository(folder)
        hosts = [f"{h}:{server.port}" for server in (secure, plain) for h in (NAME, "127.0.0.1")]
        yield SimpleNamespace(url=url, plain=plain, secure=secure, hosts=hosts, ca=authority)


@pytest.fixture
async def create(home, site, monkeypatch):
    """Makes a sandbox, whose `refusals` fill as they happen."""
    require("bwrap")
    require("curl")
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("SANDBANK_CA_FILE", str(site.ca.ca_file))
    resolve_names(monkeypatch, {NAME: ["127.0.0.1"]})
    provider = provider_named("bubblewrap", home=home)

    async def create(network, **options):
        sandbox = await provider.create(network=network, **options)
        sandbox.refusals = []

        async def note(refusal):
            sandbox.refusals.append(refusal)

        sandbox.on_refusal(note)
        return sandbox

    yield create
    for sandbox in await provider.list():
        await sandbox.destroy()


async def test_only_the_listed_index_is_reached(create, monkeypatch, tmp_path):
    await check_only_the_index_is_reached(create, monkeypatch, tmp_path / "index")


INSTALLS = {
    "pip": "pip install -q --disable-pip-version-check -t lib -i {url}/simple {package} && ls lib",
    "uv": "uv pip install -q --target lib -i {url}/simple {package} && ls lib",
    "npm": "npm i --no-audit --fetch-retries 0 --registry {url}/npm {package} && ls node_*",
    "git": "git clone -q {url}/repo/.git {package} && ls",
    "curl": "curl -sS {url}/npm/{package}",
}


@pytest.mark.parametrize("program", INSTALLS)
async def test_a_program_needs_no_settings_even_for_a_private_authority(create, site, program):
    beside_python = shutil.which(program, path=Path(sys.executable).parent)
    # A version manager's npm lies outside the system's folders, beside its node.
    folder = Path(beside_python or require(program)).parent
    mounts = [] if beside_python or folder.is_relative_to("/usr") else [Mount(folder.parent)]
    sandbox = await create(site.hosts, mounts=mounts)
    line = INSTALLS[program].format(url=site.url, package=PACKAGE)
    result = await sandbox.exec(f'PATH="{folder}:$PATH" CI=1; export CI; {line}')
    assert (result.exit_code, sandbox.refusals) == (0, []), result.stderr
    assert PACKAGE in result.stdout


async def test_a_listed_loopback_port_carries_any_protocol(create):
    async def greet(reader, writer):
        writer.write(b"hello ")
        writer.write(await reader.read())
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        sandbox = await create([f"127.0.0.1:{port}"])
        reader, writer = await sandbox.connect(port)
        writer.write(b"there")
        writer.write_eof()
        assert await reader.read() == b"hello there"
        writer.close()


async def test_each_request_on_a_connection_is_checked_and_keeps_its_host(create, site):
    sandbox = await create(site.hosts)
    allowed = f"http://{NAME}:{site.plain.port}/repo/README"
    result = await sandbox.exec(f"curl -s -H 'Host: other.test' {allowed} http://other.test/")
    assert result.stdout.startswith("cloned\n") and 'add "other.test" to `network`' in result.stdout
    _, headers = site.plain.requests[-1]
    assert (headers["Host"], headers["Proxy-Connection"]) == (f"{NAME}:{site.plain.port}", None)


async def test_a_name_may_not_lead_to_an_address_that_is_not_public(create, monkeypatch):
    """The gateway's connections are replaced too, so that no packet could leave."""
    hidden = ["127.0.0.1", "10.1.2.3", "192.168.0.7", "169.254.1.1", "100.64.0.1", "0.0.0.0"]
    hidden += ["::1", "fe80::1", "fd00::1", "::ffff:10.1.2.3", "64:ff9b::a01:203"]
    names = {f"n{n}.example.test": [address] for n, address in enumerate(hidden)}
    passing = {"mixed.example.test": ["10.1.2.3", "8.8.8.8"], "ours.example.test": ["10.9.9.9"]}
    resolve_names(monkeypatch, names | passing)
    attempts = []

    async def connect(addresses, port):
        attempts.append(addresses)
        raise ConnectionRefusedError

    monkeypatch.setattr(proxy, "_connect_to_any", connect)
    sandbox = await create(["*.example.test", "10.9.9.9", "10.1.2.3:8080"])
    for scheme in ("http", "https"):
        await sandbox.exec("curl -s " + " ".join(f"{scheme}://{n}" for n in names | passing))
    assert [refusal.host for refusal in sandbox.refusals] == 2 * list(names)
    assert 'add "10.1.2.3" to `network` too' in sandbox.refusals[1].reason
    assert attempts == 2 * [["8.8.8.8"], ["10.9.9.9"]]


async def test_it_goes_through_the_supervisors_proxy(create, site, monkeypatch, tmp_path):
    """Only that proxy can resolve the name, as in many companies. Its `Upstream` is a stand-in."""
    resolve_names(monkeypatch, {})

    async def parent(reader, writer):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            secure = await asyncio.open_connection("127.0.0.1", site.secure.port)
            await pipe((reader, writer), secure)
        else:
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nplain\n")
        writer.close()

    async with await asyncio.start_server(parent, "127.0.0.1") as server:
        rules = f"Upstream http 127.0.0.1:{server.sockets[0].getsockname()[1]}", "BasicAuth me pw"
        with ForwardProxy(tmp_path, *rules) as company:
            for name in ("http_proxy", "https_proxy"):
                monkeypatch.setenv(name, company.url.replace("//", "//me:pw@"))
            sandbox = await create([NAME], env={"https_proxy": os.environ["https_proxy"]})
            urls = f"https://{NAME}/repo/README http://{NAME}/page https://other.test"
            result = await sandbox.exec(f"curl -s {urls}; env")
            assert company.requests() == [
                f"CONNECT {NAME}:443 HTTP/1.1",
                f"GET http://{NAME}/page HTTP/1.1",
            ]
    assert result.stdout.startswith("cloned\nplain\n") and "me:pw" not in result.stdout


async def test_a_private_key_beside_a_certificate_stays_outside(
    create, site, monkeypatch, tmp_path
):
    both = tmp_path / "both.pem"
    both.write_text(site.ca.key_file.read_text() + site.ca.ca_file.read_text())
    monkeypatch.setenv("SANDBANK_CA_FILE", str(both))
    bundle = (await (await create([NAME])).exec('cat "$SSL_CERT_FILE"')).stdout
    assert site.ca.ca_file.read_text() in bundle and "PRIVATE" not in bundle


@pytest.mark.parametrize("network", [[NAME], []])
async def test_a_provider_that_cannot_enforce_a_list_refuses_it(home, network):
    with pytest.raises(UnsupportedOption, match="`network`"):
        await provider_named("local", home=home).create(network=network)
