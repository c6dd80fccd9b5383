"""A copy of an agent's own record of its session, from which a resumed run continues."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from ...errors import SupervisorError
from ...sandboxes import Sandbox, SandboxError
from ..coding import MAX_SESSION

WHOLE_HOME = "."
_PACK = """\
cd "$1" && set -- && for path in {paths}; do [ ! -e "$path" ] || set -- "$@" "$path"; done
[ $# = 0 ] || tar --exclude=./.cache --exclude=./.npm -czf - "$@" || [ $? = 1 ]"""
"""tar exits with 1 if a file grew while it was read, as a session's record may."""


class SavedSession:
    """The record comes from the sandbox and cannot be trusted. It is never unpacked outside one."""

    def __init__(
        self, folder: Path, sandbox: Sandbox, home: str, paths: str, note: Callable[[str], None]
    ) -> None:
        """`paths` are shell patterns below `home`, the agent's folder in the sandbox."""
        self._id_file, self._archive = folder / "acp-session.json", folder / "acp-session.tar.gz"
        self._sandbox, self._home, self._paths, self._note = sandbox, home, paths, note
        # Without isolation, `home` is on this machine, and is still there after the sandbox.
        self._needs_copy = sandbox.provider.isolates

    async def restore(self) -> str | None:
        """Put the record back, and return the session's id. Returns None if none was saved."""
        try:
            session_id = json.loads(self._id_file.read_bytes())["id"]
            if self._needs_copy and self._archive.stat().st_size:
                await self._sandbox.upload_archive(self._archive, self._home)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, SandboxError) as error:
            self._note(f"the agent's earlier session cannot be restored: {error}")
            return None
        return str(session_id)

    async def save(self, session_id: str) -> None:
        """Save the record. If that fails, the agent works on, and an older copy stays in place."""
        try:
            if self._needs_copy:
                await self._copy_record()
            self._id_file.write_text(json.dumps({"id": session_id}))
        except (OSError, SandboxError, SupervisorError) as error:
            self._note(f"the agent's session was not saved: {error}")

    async def _copy_record(self) -> None:
        draft = self._archive.with_suffix(".part")
        try:
            with draft.open("wb") as file:

                def write(data: bytes) -> None:
                    if file.tell() + len(data) > MAX_SESSION:
                        self._id_file.unlink(missing_ok=True)
                        raise SupervisorError(f"the session has over {MAX_SESSION >> 20} MiB")
                    file.write(data)

                script = _PACK.format(paths=self._paths)
                await self._sandbox.run_on_path(script, self._home, sink=write)
            draft.replace(self._archive)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
