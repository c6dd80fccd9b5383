"""The `local` provider: plain processes, which it cleans up but does not isolate."""

import asyncio
import os
import sys
import tarfile
from pathlib import Path

from . import python
from .errors import ProviderError, UnsupportedOption
from .host import HostProvider, HostSandbox, Plan
from .options import Options

INHERITED = ("HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
TRACKING = "subreaper" if sys.platform == "linux" else "marker"


class LocalSandbox(HostSandbox):
    """Its processes can reach any file, so each file call checks that it stays in `workdir`."""

    def _locate(self, path: str) -> str:
        real = os.path.realpath(super()._locate(path))
        if not Path(real).is_relative_to(self.workdir):
            message = f"{path!r} leads out of the working folder {self.workdir}"
            raise ProviderError(message, *self._error_context)
        return real

    async def upload_archive(self, archive: str | os.PathLike[str], path: str = ".") -> None:
        await asyncio.to_thread(self._check_entries, archive, path)
        await super().upload_archive(archive, path)

    def _check_entries(self, archive: str | os.PathLike[str], path: str) -> None:
        """Refuse an entry that would be written through a link on disk or in the archive."""
        links: set[Path] = set()
        try:
            with tarfile.open(archive, "r|gz") as entries:
                for entry in entries:
                    names = [entry.name, entry.linkname] if entry.islnk() else [entry.name]
                    for name in (Path(path, name) for name in names):
                        # The entry itself replaces a link of its name; only folders are followed.
                        folder = self._locate(str(name if entry.isdir() else name.parent))
                        if entry.isdev() or links.intersection(
                            (Path(folder), *Path(folder).parents)
                        ):
                            raise ProviderError(
                                f"the archive's entry {entry.name!r} is unsafe to unpack",
                                *self._error_context,
                            )
                    if entry.issym() or entry.islnk():
                        link = Path(path, entry.name)
                        links.add(Path(self._locate(str(link.parent)), link.name))
        except (tarfile.TarError, EOFError) as error:
            raise ProviderError(
                f"{archive} is not a tar.gz file: {error}", *self._error_context
            ) from error


class LocalProvider(HostProvider):
    name = "local"
    isolation = "isolates nothing: agents can use your files and the network as you can"
    isolates = False
    takes_allow_list = False
    _sandbox_type = LocalSandbox

    def validate(self, options: Options) -> None:
        super().validate(options)
        if options.network is False:
            wish = "turn `network` off"
        elif any(mount.must_protect for mount in options.mounts):
            wish = "keep `mounts` read-only"
        elif any(mount.target for mount in options.mounts):
            wish = "show `mounts` at another path"
        else:
            return
        raise UnsupportedOption(
            f"isolates nothing, so it cannot {wish}: leave that out, or use bubblewrap", self.name
        )

    async def why_unusable(self) -> None:
        return None

    def _launchers(self) -> Path:
        return python.launchers(self._private_folder())

    def _environment(self, options: Options) -> dict[str, str]:
        env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        first = self._launchers(), Path(sys.executable).parent
        env["PATH"] = os.pathsep.join([*map(str, first), *os.get_exec_path()])
        return env

    def _plan(self, sandbox_id: str, options: Options, workdir: Path) -> Plan:
        return Plan(wrapper=(), tracking=TRACKING, workdir=str(workdir), network=True)
