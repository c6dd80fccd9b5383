"""Reading, writing, locking and removing the files that the supervisor keeps."""

import ctypes
import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from sandbank_relay.home import flush

from .errors import SupervisorError


def too_new(what: object, found: int, known: int) -> str | None:
    """An error message if the format version `found` is newer than `known`, or else None."""
    if found > known:
        return f"{what} has format {found}, and this Sandbank reads only {known}. Upgrade Sandbank"
    return None


def read_regular_file(path: Path, max_bytes: int) -> bytes:
    """Read up to `max_bytes`. A pipe or a device raises OSError, because it might never end."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "expected a regular file, not a folder, a pipe or a device")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(max_bytes)
    finally:
        os.close(descriptor)


def write_durably(path: Path, text: str) -> None:
    """Replace a private file. A power cut leaves the old text or, once this returns, the new."""
    draft = path.with_name(f".{path.name}.draft")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def flush_file_system(folder: Path) -> None:
    """Make everything that has been written to the folder's file system survive a power cut.

    For a tree of files, this one call is much faster than flushing each file.
    """
    if sys.platform == "linux":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(number := ctypes.get_errno(), os.strerror(number), str(folder))
        finally:
            os.close(descriptor)
    else:
        os.sync()
        flush(folder)


def boot_id() -> str | None:
    """A text that changes whenever the machine starts, or None if the system does not tell."""
    try:
        if sys.platform == "linux":
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def try_lock(file: int, kind: int) -> bool:
    """Take a shared or an exclusive `flock` without waiting. Returns whether that worked."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    """Whether a process holds an exclusive `flock` on the file."""
    try:
        with open(path, "rb") as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def remove_tree(folder: Path) -> None:
    """Delete a folder, if it exists, with everything in it. No link is followed."""
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        if not folder.exists():
            return
        # Agents leave read-only folders, and trees deeper than rmtree can descend.
        if not folder.is_symlink():
            subprocess.run(["chmod", "-R", "u+rwX", folder.absolute()], capture_output=True)
        removal = subprocess.run(["rm", "-rf", folder.absolute()], capture_output=True)
        if removal.returncode:
            cause = removal.stderr.decode(errors="replace").partition("\n")[0]
            raise SupervisorError(f"cannot remove {folder}: {cause}") from None
