"""Builds the system prompt from instruction files, facts about the sandbox, and its skills."""

import asyncio
import base64
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from sandbank_relay.home import default_home

from ...disk import read_regular_file
from ...errors import SupervisorError
from ...front_matter import MAX_BYTES as MAX_SKILL_BYTES
from ...front_matter import decoded
from ...sandboxes import Sandbox
from ...specs.agent import ContextOptions
from ..skills.install import SESSION_SKILLS, SKILL_FILE, install_ignored, read_skill
from ..skills.skill import Skill, SkillError, list_for_prompt, parse_skills
from .imports import File, Imports

SKILL_FOLDERS = (".skills", ".agents/skills", ".claude/skills")
HOST_SKILLS = ".sandbank/host-skills"
"""The folder in the sandbox that gets a copy of the skills from `skill_paths` on the host."""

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
    case $folder in /*) ;; *) folder=$here/$folder ;; esac
    for skill in "$folder"/*/[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]; do
        [ ! -f "$skill" ] || file skill "$skill" "$max_skill_bytes"
    done
done
"""


@dataclass(frozen=True)
class Instructions:
    """What `gather` found in a sandbox, for a model's system prompt."""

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
    problems: list[str] = []
    folders = await _skill_folders(sandbox, options.skill_paths, problems)
    # This is enough to tell that a file is too long, even in UTF-16.
    max_bytes = 2 * options.max_bytes + 8
    found = await _inspect(sandbox, working_directory, max_bytes, folders)
    problems += [f"{path}: the file cannot be read" for path in found.unreadable]

    files: list[File] = []
    if options.global_path:
        global_file = Path(options.global_path).expanduser()
        try:
            files.append((str(global_file), read_regular_file(global_file, max_bytes)))
        except OSError as error:
            problems.append(f"{global_file}: {error.strerror}")
    imports = Imports(sandbox, max_bytes, may_import)
    files += await imports.expand(found.instructions)
    problems += imports.problems
    texts = _fit(files, options.max_bytes, problems)
    skills, invalid = parse_skills(found.skills)

    sections = [
        *(f'<instructions from="{escape(path)}">\n{text}\n</instructions>' for path, text in texts),
        _environment({**found.facts, **options.environment}),
        list_for_prompt(skills),
    ]
    prompt = "\n\n".join(filter(None, sections))
    return Instructions(prompt, skills, [path for path, _ in texts], problems + invalid)


async def _skill_folders(
    sandbox: Sandbox, skill_paths: Sequence[str] | None, problems: list[str]
) -> list[str]:
    """The folders to search in the sandbox. Skills on the host are copied in with their scripts."""
    if skill_paths is None:
        skill_paths = (*SKILL_FOLDERS, str(Path(default_home()).absolute() / "skills"))
    folders = []
    for n, folder in enumerate(dict.fromkeys([SESSION_SKILLS, *skill_paths])):
        if not folder.startswith(("/", "~")):
            folders.append(folder)
            continue
        bundles = {}
        for path in sorted(Path(folder).expanduser().glob(f"*/{SKILL_FILE}")):
            try:
                bundles[path.parent.name] = await asyncio.to_thread(read_skill, path)
            except SkillError as error:
                problems.append(f"skipped the skill {error}")
        if bundles:
            await install_ignored(sandbox, bundles, f"{HOST_SKILLS}/{n}")
            folders.append(f"{sandbox.workdir}/{HOST_SKILLS}/{n}")
    return folders


def _fit(files: list[File], room: int, problems: list[str]) -> list[tuple[str, str]]:
    """Decodes the files, and cuts the last ones so that all together fit in `room` bytes."""
    texts = []
    for path, content in files:
        whole = decoded(content).encode()
        text = whole[:room].decode(errors="ignore").strip()
        if len(whole) > room:
            problems.append(
                f"{path}: the instructions were cut after {room:,} bytes. "
                "Shorten them, or raise `context_options.max_bytes`"
            )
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
    skills: list[File] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


async def _inspect(
    sandbox: Sandbox, cwd: str | None, max_bytes: int, folders: Sequence[str]
) -> _Findings:
    """Reads up to `max_bytes` bytes of each instruction file, and the skills in `folders`."""
    arguments = shlex.join([str(max_bytes), str(MAX_SKILL_BYTES + 1), *folders])
    result = await sandbox.exec(f"set -- {arguments}\n{_SCRIPT}", cwd, timeout=30)
    if result.exit_code:
        raise SupervisorError(
            f"the project's instructions could not be read: {result.stderr.strip()}"
        )
    if not result.stdout.startswith("fact\0"):
        raise SupervisorError(
            "the project has over 12 MiB of instructions and skills. "
            "Choose fewer folders with `context_options.skill_paths`"
        )
    found = _Findings()
    fields = iter(result.stdout.split("\0")[:-1])
    for kind, name, value in zip(fields, fields, fields, strict=True):
        if kind == "fact":
            found.facts[name] = value
        elif kind == "unreadable":
            found.unreadable.append(name)
        elif kind == "instructions":
            found.instructions.append((name, base64.b64decode(value)))
        else:
            found.skills.append((name, base64.b64decode(value)))
    return found
