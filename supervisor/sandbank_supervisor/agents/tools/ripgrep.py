"""Runs ripgrep in a sandbox, or our stand-in where there is none."""

from collections.abc import Sequence
from importlib import resources

from .capture import MAX_CAPTURE, Capture
from .place import Place
from .tool import ToolError

# A sandbox's files may have no .git, and what lies above them is no part of the project.
FLAGS = (
    *("--no-config", "--no-require-git", "--hidden", "--no-messages"),
    *(f"--no-ignore-{source}" for source in ("parent", "global", "dot", "exclude")),
)
SORTS_ACROSS_FOLDERS = 14
"""Older versions, such as Debian 12's, sort by age only within each folder."""
FIND = """
program=$(command -v rg) && version=$("$program" --version) && version=${version#ripgrep }
[ "${version%%.*}" -ge "$1" ] 2>/dev/null || program=$(command -v python3 || echo "$program")
echo "$program"
"""


async def ripgrep(place: Place, folder: str, flags: Sequence[str], target: str) -> str:
    """Its output for `target` in `folder`. Hidden files count, and unreadable ones are skipped."""
    version = SORTS_ACROSS_FOLDERS if "--sortr=modified" in flags else 0
    if version not in place.ripgrep:
        place.ripgrep[version] = await _find(place, version)
    argv = [*place.ripgrep[version], *FLAGS, *flags, "--glob=!.git", target]
    out, err = Capture(), Capture()
    code = await place.run(argv, out, err, cwd=folder)
    if code and (problem := err.text().strip()):
        raise ToolError(problem.removeprefix("rg: "))
    if code > 2:
        raise ToolError(f"The search ended with status {code}. Try a narrower one.")
    if out.dropped:
        raise ToolError(f"That finds over {MAX_CAPTURE >> 20} MB. Narrow the pattern or the path.")
    return out.text()


async def _find(place: Place, version: int) -> list[str]:
    program = (await place.script(FIND, str(version))).strip()
    if not program:
        raise ToolError(
            "This sandbox has neither ripgrep nor python3. Add one to the image (apt-get install "
            "ripgrep), or use grep and find through Bash."
        )
    if program.endswith("rg"):
        return [program]
    source = resources.files(__package__).joinpath("stand_in.py").read_text()
    return [program, "-I", "-S", "-c", source]  # -I: a project's own json.py is not imported.
