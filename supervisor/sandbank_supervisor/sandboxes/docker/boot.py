"""The first program of a container. It connects to the supervisor, and then runs the keeper.

That connection is the keeper's lifeline, and brings the socket that the keeper listens on. The
sandbox's variables arrive the same way, so the engine never sees them.
"""

import os
import socket
import sys

LIFELINE = "/run/sandbank/lifeline"
HOME = "/tmp/home"
PROGRAMS = HOME + "/.local/bin"
LISTENER = 100
OLDEST_PYTHON = (3, 10)
PR_SET_NO_NEW_PRIVS = 38


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("its Python is " + sys.version.split()[0] + ", and 3.10 or later is needed")
    if not os.path.exists("/bin/sh"):
        sys.exit("it has no /bin/sh, which commands need")
    import keeper  # type: ignore[import-not-found]

    if keeper.prctl(PR_SET_NO_NEW_PRIVS, 1):
        sys.exit("the kernel refuses no-new-privileges")
    os.makedirs(PROGRAMS, exist_ok=True)
    with open(PROGRAMS + "/sandbank-agent", "w") as launcher:
        launcher.write("#!" + sys.executable + "\n")
        launcher.write("from sandbank_agent.cli import main\nraise SystemExit(main())\n")
    os.chmod(launcher.name, 0o700)
    with socket.socket(socket.AF_UNIX) as lifeline:
        if failure := lifeline.connect_ex(LIFELINE):
            sys.exit(
                "the container cannot reach the supervisor (" + os.strerror(failure) + "). The "
                "engine must run on this machine's kernel, not in a virtual machine"
            )
        [listener] = socket.recv_fds(lifeline, 1, 1)[1]
        os.dup2(listener, LISTENER)
        os.close(listener)
        os.dup2(lifeline.fileno(), 0)
    keeper.main()
