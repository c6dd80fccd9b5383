"""Stand-ins for a Python index, an npm registry and a git host, with made-up names."""

import functools
import importlib.util
import io
import json
import socket
import ssl
import subprocess
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from sandbank_supervisor.sandboxes import Mount

PACKAGE = "sandbank_stand_in"
_getaddrinfo = socket.getaddrinfo


class Registry:
    """Serves `folder` on loopback, with TLS if it has an `Authority`. `/to/URL` redirects."""

    def __init__(self, folder, authority=None):
        handler = functools.partial(_Handler, directory=folder)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._http.requests = self.requests = []
        self.port = self._http.server_port
        if authority:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(authority.cert_file, authority.key_file)
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_head(self):
        self.server.requests.append((self.path, self.headers))
        if not self.path.startswith("/to/"):
            return super().send_head()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/to/"))
        self.send_header("Content-Length", "0")
        return self.end_headers()

    def log_message(self, *_):
        pass


def add_wheel(folder):
    """Makes `/simple` an index with the package `PACKAGE`."""
    (page := folder / "simple" / PACKAGE.replace("_", "-")).mkdir(parents=True)
    with zipfile.ZipFile(page / f"{PACKAGE}-1.0-py3-none-any.whl", "w") as wheel:
        info = f"{PACKAGE}-1.0.dist-info"
        wheel.writestr(f"{PACKAGE}.py", "print('installed')")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1.0\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def add_npm_package(folder, url):
    """Makes `/npm` a registry with the package `PACKAGE`. `url` is the server's."""
    (folder / "npm").mkdir()
    manifest = {"name": PACKAGE, "version": "1.0.0"}
    with tarfile.open(folder / "npm/package.tgz", "w:gz") as archive:
        entry, data = tarfile.TarInfo("package/package.json"), json.dumps(manifest).encode()
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{url}/npm/package.tgz"}}}
    listing = {"name": PACKAGE, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    (folder / "npm" / PACKAGE).write_text(json.dumps(listing))


def add_repository(folder):
    """Makes `/repo/.git` a repository that can be cloned."""
    script = (
        "git init -q repo && cd repo && echo cloned >README && git add . && "
        "git -c user.name=a -c user.email=a@example.com commit -qm First && git update-server-info"
    )
    subprocess.run(script, shell=True, cwd=folder, check=True)


def resolve_names(monkeypatch, addresses):
    """Replace this process's resolver. Any other name does not resolve, and no query is sent."""

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        return [
            answer
            for address in addresses.get(host, [host])
            for answer in _getaddrinfo(
                address, port, family, type, proto, flags | socket.AI_NUMERICHOST
            )
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


async def check_only_the_index_is_reached(create, monkeypatch, folder):
    """A sandbox from `create` installs a package, and tries four ways to a server beside it."""
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "")
    resolve_names(monkeypatch, {"index.test": ["127.0.0.1"], "beside.test": ["127.0.0.1"]})
    add_wheel(folder)
    with Registry(folder) as index, Registry(folder) as beside:
        hosts = [f"index.test:{index.port}", f"127.0.0.1:{index.port}"]
        pip = Mount(Path(importlib.util.find_spec("pip").origin).parent, "/tools/pip")
        sandbox = await create(network=hosts, mounts=[pip])

        async def fetch(url, variables=""):
            code = f"import urllib.request as u; print(u.urlopen('{url}').status)"
            result = await sandbox.exec(f'{variables} python3 -c "{code}"')
            return result.stdout + result.stderr

        installed = await sandbox.exec(
            "PYTHONPATH=/tools python3 -m pip install -q -t lib --disable-pip-version-check "
            f"--trusted-host index.test -i http://{hosts[0]}/simple {PACKAGE}"
        )
        assert installed.exit_code == 0, installed.stderr
        assert (await sandbox.exec(f"python3 lib/{PACKAGE}.py")).stdout == "installed\n"
        assert await fetch(f"http://{hosts[1]}") == "200\n"

        by_name, by_address = f"beside.test:{beside.port}", f"127.0.0.1:{beside.port}"
        assert f'add "{by_name}" to `network`' in await fetch(f"http://{by_name}")
        assert f'add "{by_name}" to `network`' in await fetch(f"https://{by_name}")
        assert "is not allowed" in await fetch(f"http://index.test:{beside.port}")
        assert "is not allowed" in await fetch(f"http://{by_address}", "no_proxy= NO_PROXY=")
        assert "is not allowed" in await fetch(f"http://{hosts[0]}/to/http://{by_name}")
        assert "Connection refused" in await fetch(f"http://{hosts[0]}/to/http://{by_address}")
        assert "Connection refused" in await fetch(f"http://{by_address}", "no_proxy='*'")
        assert beside.requests == []
