"""The limits on what is copied, merged and stored. docs/reference/repository.md lists them."""

from .errors import WorkspaceError

# A tree over either of these is refused.
MAX_ENTRIES = 200_000
MAX_BYTES = 4 << 30

# A file or folder over these is left out, and reported.
MAX_FILE_BYTES = 2 << 30
MAX_DEPTH = 100
MAX_SANITIZED_BYTES = 32 << 20  # A repository's index, and a file named HEAD, are read whole.

# A longer text that both sides changed is a conflict: git merges in memory.
MAX_MERGE_BYTES = 8 << 20
MAX_MERGE_LINES = 200_000

# A branch has the agents' work as one commit if they made more commits than this.
MAX_COMMITS = 5000

# A folder with a longer .gitignore is refused.
MAX_IGNORE_BYTES = 1 << 20

# A durable workspace refuses what is over these.
MAX_NAME_BYTES = 255
MAX_LABEL_LENGTH = 200
MAX_LOG_BYTES = 64 << 10
MAX_ROWS = 10_000


def check_total(where: object, entries: int, size: int) -> None:
    if entries > MAX_ENTRIES or size > MAX_BYTES:
        raise WorkspaceError(
            f"{where} holds more than {MAX_ENTRIES:,} files or {MAX_BYTES >> 30} GiB. "
            "List the large files in .gitignore, and use `mounts` for those that an agent needs"
        )


def check_ignore_file(path: object, size: int) -> None:
    if size > MAX_IGNORE_BYTES:
        raise WorkspaceError(f"{path} is over {MAX_IGNORE_BYTES:,} bytes. Shorten that file")
