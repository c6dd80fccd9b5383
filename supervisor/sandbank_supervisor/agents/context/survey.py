"""All that a prompt needs from a sandbox, in one command."""

import base64
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...errors import SupervisorError
from ...sandboxes import Sandbox
from ..skills.skill import MAX_BYTES as MAX_SKILL_BYTES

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
        if [ -f "$1/$name" ]; then file instructions "$1/$name" "$most"; break; fi
    done
}
most=$1 most_of_skill=$2; shift 2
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
        [ ! -f "$skill" ] || file "skill:$folder" "$skill" "$most_of_skill"
    done
done
"""

File = tuple[str, bytes]


@dataclass
class Survey:
    facts: dict[str, str] = field(default_factory=dict)
    instructions: list[File] = field(default_factory=list)
    skills: dict[str, list[File]] = field(default_factory=dict)
    """By the folder in which they were looked for."""
    unreadable: list[str] = field(default_factory=list)


async def survey(sandbox: Sandbox, cwd: str | None, most: int, folders: Sequence[str]) -> Survey:
    """Of each file of instructions, the first `most` bytes are read."""
    arguments = shlex.join([str(most), str(MAX_SKILL_BYTES + 1), *folders])
    result = await sandbox.exec(f"set -- {arguments}\n{_SCRIPT}", cwd, timeout=30)
    if result.exit_code:
        raise SupervisorError(
            f"could not look around sandbox {sandbox.id}: {result.stderr.strip()}"
        )
    if not result.stdout.startswith("fact\0"):
        raise SupervisorError(f"sandbox {sandbox.id} has over 12 MiB of instructions and skills")
    found = Survey(skills={folder: [] for folder in folders})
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
