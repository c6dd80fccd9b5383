"""Real certificates, and a real forward proxy on loopback."""

import socket
import subprocess
from pathlib import Path

import trustme

from .programs import require
from .relay import free_port, until


class Authority:
    """A CA in `ca_file`, and one certificate of it in `cert_file` and `key_file`."""

    def __init__(self, folder, names=("localhost", "127.0.0.1"), **options):
        ca = trustme.CA()
        issued = ca.issue_cert(*names, **options)
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.ca_file, self.cert_file, self.key_file = (
            Path(folder, f"{name}.pem") for name in ("ca", "cert", "key")
        )
        ca.cert_pem.write_to_path(self.ca_file)
        issued.cert_chain_pems[0].write_to_path(self.cert_file)
        issued.private_key_pem.write_to_path(self.key_file)


class ForwardProxy:
    """tinyproxy, with further lines of its configuration. Use it as a context manager."""

    def __init__(self, folder, *rules):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._config, self._log = (Path(folder, f"proxy-{self.port}.{e}") for e in ("conf", "log"))
        lines = [f"Port {self.port}", "Listen 127.0.0.1", "LogLevel Connect", *rules]
        self._config.write_text("\n".join([*lines, f'LogFile "{self._log}"', ""]))

    def __enter__(self):
        self._process = subprocess.Popen([require("tinyproxy"), "-d", "-c", self._config])
        until(self._listening)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def requests(self):
        """The first line of each request so far."""
        lines = self._log.read_text().splitlines()
        return [line.partition("): ")[2] for line in lines if "Request (file" in line]

    def _listening(self):
        assert self._process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
