"""The first process of a sandbox on this machine: it starts the others, and ends them all.

It runs under `python -I -S` once for every sandbox, so it imports nothing of Sandbank's. It uses
the C modules behind `socket` and `signal`, because the wrappers would slow its start by half.
Its standard input is a lifeline: the settings arrive there, and it closes when the supervisor dies.

Each connection to the control socket carries one request, a marshalled tuple after its length.
The answers are single numbers:

    ("start", argv, cwd, env) + 3 files   a serial number or -errno; later the return code.
                                          Hanging up before that kills the process.
    ("terminal", argv, cwd, env, size)    the same, with the pseudo-terminal beside the serial
                                          number. `size` is a packed `struct winsize`.
    ("kill", serial, signal)              0
    ("discard",) + a pipe                 none; the keeper reads the pipe to its end
    ("socket", address)                   0 + a new socket in the sandbox's network, of the right
                                          family to listen at or connect to that address
    ("mounts",)                           0 + a file; the mounts last as long as it is open
    ("stop",)                             none; the connection closes when every process is gone
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket as socket
import ctypes
import errno
import marshal
import os
import select
import sys
import time

MARKER = "SANDBANK_KEEPER"
NUMBER_SIZE = 4
READY = b"\0"
EXPIRED = -1000  # In place of a return code: it was killed as the sandbox's lifetime ended.
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 4, 15, 36
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT, *STOP_SIGNALS)


def pack(number: int) -> bytes:
    return number.to_bytes(NUMBER_SIZE, "big", signed=True)


def unpack(data: bytes | bytearray) -> int:
    return int.from_bytes(data[:NUMBER_SIZE], "big", signed=True)


def send_signal(pid: int, number: int) -> bool:
    """Returns whether any process got the signal. A negative `pid` names a group."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Caller:
    """One connection, and what has arrived on it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.data = bytearray()
        self.files: list[int] = []
        self.pid = 0

    def answer(self, number: int, *files: int) -> None:
        try:
            packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in files)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)] if files else []
            self.connection.sendmsg([pack(number)], rights)
        except OSError:
            return  # The hang-up is handled when it is read.

    def receive(self) -> bool:
        """Read what has arrived. Returns False if the caller has hung up."""
        try:
            data, rights, _, _ = self.connection.recvmsg(1 << 16, socket.CMSG_SPACE(3 * 4))
        except OSError:
            return False
        for _, _, packed in rights:
            for fd in memoryview(packed).cast("i"):
                os.set_inheritable(fd, False)
                self.files.append(fd)
        self.data += data
        return bool(data)

    def send_socket(self, family: int) -> None:
        try:
            made = socket.socket(family)
        except OSError as error:
            self.answer(-(error.errno or errno.EINVAL))
        else:
            self.answer(0, made.fileno())
            made.close()


class Keeper:
    """Serves the control socket. `tracking` says how it finds all of the sandbox's processes.

    With "namespace", it is the first process of a PID namespace. With "subreaper", Linux makes it
    the parent of every orphan. With "marker", it looks for a variable that it gave each process.
    """

    def __init__(self, env: dict[str, str], tracking: str) -> None:
        self.tracking = tracking
        self.mark = os.urandom(8).hex()
        self.env = {**env, MARKER: self.mark} if tracking == "marker" else env
        self.poller = select.poll()
        self.callers: dict[int, Caller] = {}  # By file descriptor.
        self.running: dict[int, Caller] = {}
        self.groups: dict[int, int] = {}  # By serial number, since process ids are used again.
        self.serial = 0
        self.expired = False

    def serve(self, control: socket.socket, lifetime: float | None) -> None:
        """Return when the sandbox is to end."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        # The first process of a namespace ignores signals from inside, unless it has a handler.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for number in (signal.SIGCHLD, *(() if self.tracking == "namespace" else STOP_SIGNALS)):
            signal.signal(number, lambda *_: None)
        for fd in (0, signals, control.fileno()):
            self.poller.register(fd, select.POLLIN)
        os.write(0, READY)
        deadline = time.monotonic() + (lifetime or float("inf"))
        while (left := deadline - time.monotonic()) > 0:
            for fd, _ in self.poller.poll(min(left, 3600) * 1000):
                if fd == 0:
                    return
                if fd == signals:
                    if set(os.read(signals, 4096)) - {signal.SIGCHLD}:
                        return
                    self.reap()
                elif fd == control.fileno():
                    accepted = control._accept()[0]  # type: ignore[attr-defined]
                    self.callers[accepted] = Caller(socket.socket(fileno=accepted))
                    self.poller.register(accepted, select.POLLIN)
                elif fd in self.callers:
                    if not self.handle(self.callers[fd]):
                        return
                elif not os.read(fd, 1 << 16):  # A pipe whose output is discarded.
                    self.poller.unregister(fd)
                    os.close(fd)
        self.expired = True

    def handle(self, caller: Caller) -> bool:
        """Read from a caller and do what it asks. Returns False if the sandbox is to end."""
        is_connected = caller.receive()
        if is_connected and len(caller.data) < NUMBER_SIZE + unpack(caller.data):
            return True
        match marshal.loads(caller.data[NUMBER_SIZE:]) if is_connected else None:
            case ("start", argv, cwd, env):
                caller.answer(self.start(caller, argv, cwd, env))
            case ("terminal", argv, cwd, env, size):
                self.start_on_terminal(caller, argv, cwd, env, size)
            case ("kill", serial, number):
                if serial in self.groups:
                    send_signal(-self.groups[serial], number)
                caller.answer(0)
            case ("discard",):
                self.poller.register(caller.files.pop(), select.POLLIN)
            case ("socket", address):
                caller.send_socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
            case ("mounts",):
                with open("/proc/self/ns/mnt", "rb", buffering=0) as namespace:
                    caller.answer(0, namespace.fileno())
            case ("stop",):
                return False
            case _:
                if self.running.get(caller.pid) is caller:
                    send_signal(-caller.pid, signal.SIGKILL)
                self.poller.unregister(caller.connection)
                del self.callers[caller.connection.fileno()]
                caller.connection.close()
        while caller.files:
            os.close(caller.files.pop())
        return True

    def start(self, caller: Caller, argv: list[str], cwd: str, env: dict[str, str]) -> int:
        env = {**self.env, **env}
        try:
            # posix_spawnp takes the folder and the search path from the process that calls it.
            os.chdir(cwd)
            os.environ["PATH"] = env["PATH"]
            caller.pid = os.posix_spawnp(
                argv[0],
                argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate(caller.files)],
                setpgroup=0,
                setsigmask=(),
                setsigdef=RESET_SIGNALS,
            )
        except OSError as error:
            return -(error.errno or errno.EINVAL)
        except (ValueError, TypeError, IndexError):
            return -errno.EINVAL
        return self.track(caller)

    def start_on_terminal(
        self, caller: Caller, argv: list[str], cwd: str, env: dict[str, str], size: bytes
    ) -> None:
        """The terminal is made in here, so that the sandbox has it under /dev/pts."""
        import fcntl
        import termios

        try:
            os.chdir(cwd)
            caller.pid, terminal = os.forkpty()
        except OSError as error:
            caller.answer(-(error.errno or errno.EINVAL))
            return
        if not caller.pid:
            try:
                signal.set_wakeup_fd(-1)
                for number in RESET_SIGNALS:
                    signal.signal(number, signal.SIG_DFL)
                fcntl.ioctl(0, termios.TIOCSWINSZ, size)
                os.execvpe(argv[0], argv, {**self.env, **env})
            except OSError as error:
                os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}\n"))
            finally:
                os._exit(127)
        caller.answer(self.track(caller), terminal)
        os.close(terminal)

    def track(self, caller: Caller) -> int:
        """Note the caller's new process, and return its serial number."""
        self.serial += 1
        self.running[caller.pid] = caller
        self.groups[self.serial] = caller.pid
        return self.serial

    def reap(self) -> bool:
        """Report the processes that have ended, and say whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if caller := self.running.pop(ended[0], None):
                    code = os.waitstatus_to_exitcode(ended[1])
                    caller.answer(EXPIRED if self.expired and code == -signal.SIGKILL else code)
        except ChildProcessError:
            return False
        finally:
            self.groups = {n: group for n, group in self.groups.items() if send_signal(-group, 0)}
        return True

    def end_all(self) -> None:
        """Kill every process. This takes several rounds, since each death may leave new orphans."""
        for group in self.groups.values():
            send_signal(-group, signal.SIGKILL)
        while self.reap() or self.tracking == "marker":
            killed = [send_signal(pid, signal.SIGKILL) for pid in self.remaining_processes()]
            if not any(killed):
                break
            time.sleep(0.002)
        self.reap()

    def remaining_processes(self) -> list[int]:
        if self.tracking == "namespace":
            return [-1]
        if self.tracking == "subreaper":
            return [int(n) for n in os.listdir("/proc") if n.isdigit() and is_our_child(n)]
        import subprocess  # Slow to import, and only this fallback needs it.

        listing = subprocess.run(["/bin/ps", "axeww"], capture_output=True).stdout
        mark = f"{MARKER}={self.mark}".encode()
        return [int(line.split()[0]) for line in listing.splitlines() if mark in line]


def is_our_child(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid()
    except (OSError, IndexError):
        return False


def split_off_warden(control: int) -> None:
    """Fork, and return in the child, which becomes the keeper. The parent becomes its warden.

    If either of them is killed, the other ends the sandbox.
    """
    for number in (signal.SIGCHLD, *STOP_SIGNALS):
        signal.signal(number, signal.SIG_DFL)
    adopt_orphans(b"sandbank-warden")
    if child := os.fork():
        os.close(control)
        os.waitpid(child, 0)
        Keeper({}, "subreaper").end_all()
        os._exit(0)
    adopt_orphans(b"sandbank-keeper")


def adopt_orphans(name: bytes) -> None:
    prctl(PR_SET_NAME, name)  # Outlives `killall -9 python`.
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # A fork of the supervisor may hold the lifeline open.
    prctl(PR_SET_CHILD_SUBREAPER, 1)


def prctl(option: int, value: int | bytes) -> int:
    return int(ctypes.CDLL(None).prctl(option, value, 0, 0, 0))


def main() -> None:
    with open(0, "rb", closefd=False) as lifeline:
        control, env, tracking, lifetime = marshal.loads(
            lifeline.read(unpack(lifeline.read(NUMBER_SIZE)))
        )
    os.set_inheritable(control, False)
    if tracking == "namespace":
        if os.getpid() != 1:
            sys.exit("the keeper is not the first process of a namespace")
        prctl(PR_SET_NAME, b"sandbank-keeper")
        prctl(PR_SET_DUMPABLE, 0)  # Nothing inside may trace it or take its files.
    elif tracking == "subreaper":
        split_off_warden(control)
    keeper = Keeper(env, tracking)
    listener = socket.socket(fileno=control)
    try:
        keeper.serve(listener, lifetime)
    finally:
        keeper.end_all()
    os._exit(0)
