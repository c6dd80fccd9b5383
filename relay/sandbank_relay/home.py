"""The folder in which Sandbank keeps its data."""

import errno
import fcntl
import os
import secrets
from pathlib import Path

import platformdirs


def default_home() -> Path:
    """`SANDBANK_HOME`, or else the platform's folder for user data."""
    given = os.environ.get("SANDBANK_HOME")
    return Path(given).expanduser().absolute() if given else platformdirs.user_data_path("sandbank")


def local_admin_token(home: Path) -> str:
    """The admin token of this user's loopback relays, made on first use."""
    path = home / "admin-token"
    if not path.exists():
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linked into place, so that relays which start together agree on one whole token.
        draft = home / f".admin-token-{secrets.token_hex(8)}"
        try:
            draft.touch(0o600)
            draft.write_text(secrets.token_urlsafe(32) + "\n")
            flush(draft)
            os.link(draft, path)
        except FileExistsError:
            pass
        finally:
            draft.unlink(missing_ok=True)
    if token := path.read_text("utf-8-sig").strip():
        return token
    raise OSError(f"{path} is empty. Delete it to get a new token")


def flush(*paths: str | Path) -> None:
    """Makes each file's content, or the names in each folder, survive a power cut.

    All the paths must be on the same disk.
    """
    for number, path in enumerate(paths, 1):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if number == len(paths):
                _flush_disk_cache(descriptor)
        finally:
            os.close(descriptor)


def _flush_disk_cache(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the disk's own cache. This writes out all of it."""
    if full_fsync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_fsync)
        except OSError as error:
            # Some file systems, such as network shares, offer nothing beyond `fsync`.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
