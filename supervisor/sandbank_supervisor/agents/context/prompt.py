"""Builds the system prompt from instruction files, facts about the sandbox, and its skills."""

import base64
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from sandbank_relay.home import default_home

from ...disk import read_regular_file
from ...errors import SupervisorError
from ...front_matter import MAX_BYTES as MAX_SKILL_BYTES
from ...front_matter import encoding_of
from ...sandboxes import Sandbox
from ...specs.agent import ContextOptions
from ..skills.install import SESSION_SKILLS
from ..skills.skill import Skill, list_for_prompt, parse_skills
from .imports import File, Imports

SKILL_FOLDERS = (".skills", ".agents/skills", ".claude/skills")

# Prints records of three fields, each ended by a zero byte: a kind, a name and a value.
_SCRIPT = r"""
fact() { printf 'fact\0%s\0%s\0' "$1" "$2"; }
file() {
    if [ -r "$2" ]; then printf '%s\0%s\0' "$1" "$2"; head -c "$3" "$2" | base64; printf '\0'
    else printf 'unreadable\0%s\0\0' "$2"; fi
}
instructions() {
    [ "$1" = "$top" ] || instructions "${1%/*}"
    for name in AGENTS.md CLAUDE.md; do
        if [ -f "$1/$name" ]; then file instructions "$1/$name" "$max_bytes"; break; fi
    done
}
max_bytes=$1 max_skill_bytes=$2; shift 2
fact cwd "$PWD"
fact shell "$(command -v bash || echo /bin/sh)"
fact platform "$(uname -sm)"
now=$(date '+%Y-%m-%d %Z')
fact date "${now%% *}"
fact timezone "${now#* }"
here=${PWD%/}; top=$here
while [ -n "$top" ] && [ ! -e "$top/.git" ]; do top=${top%/*}; done
if [ -e "$top/.git" ]; then
    command -v timeout >/dev/null && patience='timeout 2' || patience=
    $patience git --no-optional-locks -c core.fsmonitor= status --porcelain=v2 --branch | {
        count=0 branch=
        while read -r mark key value; do
            [ "$mark" = '#' ] || count=$((count + 1))
            [ "$mark $key" != '# branch.head' ] || branch=$value
        done
        if [ -n "$branch" ]; then fact git_branch "$branch"; fact git_changed_files "$count"; fi
    }
else top=$here; fi
instructions "$here"
for folder; do
    for skill in "$here/$folder"/*/[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]; do
        [ ! -f "$skill" ] || file "skill:$folder" "$skill" "$max_skill_bytes"
    done
done
"""


@dataclass(frozen=True)
class Instructions:
    prompt: str
    skills: list[Skill]
    sources: list[str]
    """The files that the instructions came from."""
    problems: list[str]
    """One message for each file, import or skill that was cut or skipped."""

    def system_prompt(self, hints: Mapping[str, str]) -> str:
        """The prompt, with a line of advice for each tool."""
        lines = [f"- {tool}: {hint}" for tool, hint in hints.items()]
        return "\n".join([self.prompt, "", "# Tools", *lines]) if lines else self.prompt


async def gather(
    sandbox: Sandbox,
    working_directory: str | None = None,
    options: ContextOptions | None = None,
    *,
    may_import: Callable[[str], bool] = lambda path: True,
) -> Instructions:
    """Inspect the sandbox with one command, and then read the files that instructions import.

    Call this once for each agent, because providers cannot cache a prompt that changes.
    """
    options = options or ContextOptions()
    folders = options.skill_paths
    if folders is None:
        folders = (*SKILL_FOLDERS, str(Path(default_home()).absolute() / "skills"))
    folders = list(dict.fromkeys([SESSION_SKILLS, *folders]))
    inside = [folder for folder in folders if not folder.startswith(("/", "~"))]
    # This is enough to tell that a file is too long, even in UTF-16.
    max_bytes = 2 * options.max_bytes + 8
    found = await _inspect(sandbox, working_directory, max_bytes, inside)
    problems = [f"{path}: it cannot be read" for path in found.unreadable]

    global_file = [Path(options.global_path).expanduser()] if options.global_path else []
    imports = Imports(sandbox, max_bytes, may_import)
    files = _read(global_file, max_bytes, problems) + await imports.expand(found.instructions)
    problems += imports.problems
    texts = _fit(files, options.max_bytes, problems)

    candidates: list[File] = []
    for folder in folders:
        if folder in inside:
            candidates += found.skills[folder]
        else:
            paths = sorted(Path(folder).expanduser().glob("*/[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"))
            candidates += _read(paths, MAX_SKILL_BYTES + 1, problems)
    skills, invalid = parse_skills(candidates)

    sections = [
        *(f'<instructions from="{escape(path)}">\n{text}\n</instructions>' for path, text in texts),
        _environment({**found.facts, **options.environment}),
        list_for_prompt(skills),
    ]
    prompt = "\n\n".join(filter(None, sections))
    return Instructions(prompt, skills, [path for path, _ in texts], problems + invalid)


def _read(paths: Iterable[Path], max_bytes: int, problems: list[str]) -> list[File]:
    files = []
    for path in paths:
        try:
            files.append((str(path), read_regular_file(path, max_bytes)))
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
    return files


def _fit(files: list[File], room: int, problems: list[str]) -> list[tuple[str, str]]:
    """Decodes the files, and cuts the last ones so that all together fit in `room` bytes."""
    texts = []
    for path, content in files:
        whole = content.decode(encoding_of(content), "replace").replace("\r\n", "\n").encode()
        text = whole[:room].decode(errors="ignore").strip()
        if len(whole) > room:
            problems.append(f"{path}: cut after {room:,} bytes; shorten it or raise max_bytes")
            text = text and f"{text}\n[The rest of this file is cut.]"
        room -= min(room, len(whole))
        if text:
            texts.append((path, text))
    return texts


def _environment(fields: Mapping[str, str]) -> str:
    lines = (f"<{escape(key)}>{escape(value)}</{escape(key)}>" for key, value in fields.items())
    return "\n".join(["<environment_context>", *lines, "</environment_context>"])


@dataclass
class _Findings:
    """What `_SCRIPT` found in a sandbox."""

    facts: dict[str, str] = field(default_factory=dict)
    instructions: list[File] = field(default_factory=list)
    skills: dict[str, list[File]] = field(default_factory=dict)
    """The SKILL.md files in each of the folders that were searched."""
    unreadable: list[str] = field(default_factory=list)


async def _inspect(
    sandbox: Sandbox, cwd: str | None, max_bytes: int, folders: Sequence[str]
) -> _Findings:
    """Reads up to `max_bytes` bytes of each instruction file, and the skills in `folders`."""
    arguments = shlex.join([str(max_bytes), str(MAX_SKILL_BYTES + 1), *folders])
    result = await sandbox.exec(f"set -- {arguments}\n{_SCRIPT}", cwd, timeout=30)
    if result.exit_code:
        raise SupervisorError(f"could not inspect sandbox {sandbox.id}: {result.stderr.strip()}")
    if not result.stdout.startswith("fact\0"):
        raise SupervisorError(f"sandbox {sandbox.id} has over 12 MiB of instructions and skills")
    found = _Findings(skills={folder: [] for folder in folders})
    fields = iter(result.stdout.split("\0")[:-1])
    for kind, name, value in zip(fields, fields, fields, strict=True):
        if kind == "fact":
            found.facts[name] = value
        elif kind == "unreadable":
            found.unreadable.append(name)
        elif kind == "instructions":
            found.instructions.append((name, base64.b64decode(value)))
        else:
            found.skills[kind.removeprefix("skill:")].append((name, base64.b64decode(value)))
    return found
