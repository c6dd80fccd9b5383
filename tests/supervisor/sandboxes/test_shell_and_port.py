"""`sandbank shell` and `sandbank port`, on a real `sandbank run`."""

import fcntl
import os
import pty
import select
import signal
import socket
import struct
import subprocess
import termios
import urllib.request
from types import SimpleNamespace

import pytest

from support.clouds.cloudflare import Cloudflare
from support.command import Sandbank, finish
from support.programs import require
from support.relay import until

TEAM = """
[prepare]
command = "mkdir -p .venv/bin && touch .venv/pyvenv.cfg && ln -s /bin/echo .venv/bin/prepared"

[agents.dev]
command = "python3 -m http.server -b 127.0.0.1 8000"
env = { GREETING = "hello" }

[agents.cloud]
command = "echo Serving; sleep 600"
providers = ["cloudflare"]

[agents.brief]
command = "echo Serving; until [ -e stop ]; do sleep 0.1; done"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    require("bwrap")
    sandbank = Sandbank(tmp_path_factory.mktemp("run"))
    (sandbank.folder / "team.toml").write_text(TEAM)
    (sandbank.folder / "page").write_text("served")

    def are_serving():
        logs = sandbank.home.glob("runs/*/agents/*/output.log")
        return sum("Serving" in log.read_text() for log in logs) == 3

    with Cloudflare() as cloud, sandbank.start("run", env=cloud.env) as process:

        def start(command, agent, *arguments, **options):
            return sandbank.start(command, folder.name, agent, *arguments, env=cloud.env, **options)

        try:
            until(lambda: are_serving() or process.poll() is not None, 120)
            assert process.poll() is None, process.stderr.read()
            (folder,) = sandbank.home.glob("runs/*")
            yield SimpleNamespace(start=start, folder=folder)
        finally:
            process.terminate()
            finish(process)


@pytest.mark.parametrize("agent", ["dev", "cloud"])
def test_a_command_has_its_streams_and_its_status(run, agent):
    line = "cat page -; prepared ' here'; echo oops >&2; exit 7"
    shell = run.start("shell", agent, "--", "sh", "-c", line, stdin=subprocess.PIPE)
    assert shell.communicate("+typed", timeout=90) == ("served+typed here\n", "oops\n")
    assert shell.returncode == 7


def test_a_shell_has_a_real_terminal_and_restores_the_users(run):
    keyboard, users = pty.openpty()
    seen = b""

    def expect(text):
        nonlocal seen
        while text not in seen:
            assert select.select([keyboard], [], [], 60)[0], seen
            seen += os.read(keyboard, 4096)
        seen = seen.partition(text)[2]

    def resize(columns, rows):
        fcntl.ioctl(keyboard, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    resize(132, 43)
    before = termios.tcgetattr(users)
    with run.start("shell", "dev", stdin=users, stdout=users, stderr=users) as shell:
        try:
            expect(b"bash-")
            os.write(keyboard, b'echo "$GREETING $(pwd) $(stty size) $(tty)"\r')
            expect(b"hello /sandbox 43 132 /dev/pts/0")
            # Ctrl-C goes to `cat`, because a shell can lose a signal just before it runs `exec`.
            os.write(keyboard, b"cat page -\r")
            expect(b"served")
            os.write(keyboard, b"\x03")
            expect(b"bash-")
            resize(100, 30)
            shell.send_signal(signal.SIGWINCH)
            os.write(keyboard, b"until stty size | grep 100; do sleep 0.05; done; exit 5\r")
            expect(b"exit\r\n")
            assert shell.wait(60) == 5
        finally:
            shell.kill()
    assert termios.tcgetattr(users) == before
    os.close(keyboard)
    os.close(users)


def test_a_wrong_agent_gets_the_right_ones(run):
    done = finish(run.start("shell", "deb"))
    assert done.returncode == 1
    assert "there is no agent 'deb'. These agents have a sandbox: " in done.stderr
    assert "cloud, dev" in done.stderr


def test_a_port_reaches_a_server_without_network_until_its_agent_ends(run):
    with run.start("port", "dev", 8000) as port:
        url = port.stdout.readline().strip()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{url}/page") as page:
            assert page.read() == b"served"
        port.send_signal(signal.SIGTERM)
        assert finish(port).returncode == 128 + signal.SIGTERM
    with run.start("port", "brief", 8000) as port:
        assert port.stdout.readline().startswith("http://127.0.0.1:")
        (run.folder / "agents/brief/files/stop").touch()
        assert "The sandbox of brief has ended" in finish(port).stderr


async def test_a_server_at_the_ipv6_localhost_is_reached(sandbox):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    server = await sandbox.start(["python3", "-um", "http.server", "-b", "::1", "0"])
    port = int((await server.stdout.readline()).split()[5])
    reader, writer = await sandbox.connect(port)
    writer.write(b"GET / HTTP/1.0\r\n\r\n")
    assert await reader.readline() == b"HTTP/1.0 200 OK\r\n"
    writer.close()
