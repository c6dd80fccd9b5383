"""Records what a model has seen of each file, so that Write erases nothing unseen."""

from hashlib import sha256


class SeenFiles:
    """For each file, the version that the model saw last, and the lines of it that are unread."""

    def __init__(self, *, is_enforced: bool) -> None:
        self.is_enforced = is_enforced
        """Whether Write refuses to replace a file that has unread lines."""
        self._unread: dict[str, tuple[bytes, list[range]]] = {}

    def note_whole(self, path: str, content: bytes) -> None:
        self._unread[path] = sha256(content).digest(), []

    def note_page(self, path: str, content: bytes, page: range, total_lines: int) -> None:
        """The pages of one version add up, in whatever order they are read."""
        digest = sha256(content).digest()
        known, unread = self._unread.get(path, (None, []))
        rest = []
        for lines in unread if known == digest else [range(1, total_lines + 1)]:
            rest.append(range(lines.start, min(lines.stop, page.start)))
            rest.append(range(max(lines.start, page.stop), lines.stop))
        self._unread[path] = digest, [lines for lines in rest if lines]

    def note_edit(self, path: str, before: bytes, after: bytes) -> None:
        """The model knows an edited file only if it knew the whole file before the edit."""
        if self.first_unread_line(path, before) is None:
            self.note_whole(path, after)

    def first_unread_line(self, path: str, content: bytes) -> int | None:
        known, unread = self._unread.get(path, (None, []))
        if known != sha256(content).digest():
            return 1
        return unread[0].start if unread else None
