"""Follows the `@path` imports of instruction files, as Claude Code does for `CLAUDE.md`."""

import base64
import posixpath
import re
from collections.abc import Callable
from pathlib import PurePosixPath

from ...front_matter import decoded
from ...sandboxes import ProviderError, Sandbox
from ..tools.executor import Executor

MAX_DEPTH = 5
MAX_MENTIONS = 200
"""How many different words that begin with @ are looked up in all files together."""

_CODE = re.compile(r"^[ \t]*(```|~~~).*?(^[ \t]*\1|\Z)|``[^\n]*?``|`[^`\n]*`", re.DOTALL | re.M)
_MENTION = re.compile(r"(?<!\S)@((?:\\ |[^\s\\\0#])+)")
_SURELY_A_PATH = re.compile(r"^(~|\.\.?)?/|\.md$", re.IGNORECASE)
_READ = '[ -f "$1" ] && [ -r "$1" ] && head -c "$2" "$1" | base64'

File = tuple[str, bytes]


def mentions_in(content: bytes) -> list[str]:
    """The words after an @, outside of code. Some are not paths, such as `@alice`."""
    prose = _CODE.sub(" ", decoded(content))
    words = (word.replace("\\ ", " ").rstrip(".,;:!?)") for word in _MENTION.findall(prose))
    return [word for word in dict.fromkeys(words) if word]


class Imports:
    """Reads up to `max_bytes` of each imported file, and only from the sandbox's working folder."""

    def __init__(self, sandbox: Sandbox, max_bytes: int, may_read: Callable[[str], bool]) -> None:
        self.problems: list[str] = []
        self._executor = Executor(sandbox)
        self._max_bytes, self._may_read = max_bytes, may_read
        self._taken: set[str] = set()
        self._mentions_left = MAX_MENTIONS

    async def expand(self, files: list[File]) -> list[File]:
        """Returns each file, followed by the files that it imports. No file is repeated."""
        self._taken.update(path for path, _ in files)
        return [each for file in files for each in await self._with_imports(file, depth=0)]

    async def _with_imports(self, file: File, depth: int) -> list[File]:
        path, content = file
        mentions, files = mentions_in(content), [file]
        if len(mentions) > self._mentions_left:
            self.problems.append(f"{path}: skipped the @imports after the first {MAX_MENTIONS}")
            del mentions[self._mentions_left :]
        self._mentions_left -= len(mentions)
        for mention in mentions:
            try:
                if imported := await self._read(mention, posixpath.dirname(path), depth + 1):
                    files += await self._with_imports(imported, depth + 1)
            except ValueError as error:
                if _SURELY_A_PATH.search(mention):
                    self.problems.append(f"{path}: skipped the import @{mention}: {error}")
        return files

    async def _read(self, mention: str, folder: str, depth: int) -> File | None:
        """Returns None if the file is already in the prompt. Raises ValueError to skip it."""
        try:
            root, path = await self._executor.resolve(".", posixpath.join(folder, mention))
            if mention.startswith("~") or not PurePosixPath(path).is_relative_to(root):
                raise ValueError("it is outside the agent's folder")
            if path in self._taken:
                return None
            if depth > MAX_DEPTH:
                raise ValueError(f"imports nest at most {MAX_DEPTH} deep")
            if not self._may_read(path):
                raise ValueError("the policy does not let the agent read it")
            encoded = await self._executor.script(_READ, path, str(self._max_bytes))
        except ProviderError:
            raise ValueError("there is no such file") from None
        content = base64.b64decode(encoded)
        if "\0" in decoded(content):
            raise ValueError("it is not text")
        self._taken.add(path)
        return path, content
