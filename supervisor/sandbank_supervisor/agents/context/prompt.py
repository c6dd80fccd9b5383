"""The system prompt: instructions, the environment and the list of skills."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path

from sandbank_relay.home import default_home

from ...disk import read_regular_file
from ...sandboxes import Sandbox
from ...specs.context_options import ContextOptions
from ..skills.skill import MAX_BYTES as MAX_SKILL_BYTES
from ..skills.skill import Skill, encoding_of, select
from ..skills.tool import listing
from .survey import File, survey


@dataclass(frozen=True)
class Instructions:
    prompt: str
    skills: list[Skill]
    sources: list[str]
    """The files that the instructions came from."""
    problems: list[str]
    """What was cut, could not be read or is no valid skill."""

    def system_prompt(self, hints: Mapping[str, str]) -> str:
        """The prompt, with a line of advice for each tool."""
        lines = [f"- {tool}: {hint}" for tool, hint in hints.items()]
        return "\n".join([self.prompt, "", "# Tools", *lines]) if lines else self.prompt


async def gather(
    sandbox: Sandbox, working_directory: str | None = None, options: ContextOptions | None = None
) -> Instructions:
    """Look around the sandbox with one command. Do it once: a changing prompt is not cached."""
    options = options or ContextOptions()
    folders = options.skill_paths
    if folders is None:
        folders = (".skills", str(Path(default_home()).absolute() / "skills"))
    inside = [folder for folder in folders if not folder.startswith(("/", "~"))]
    most = 2 * options.max_bytes + 8  # Enough to see that a file is too long, in UTF-16 too.
    found = await survey(sandbox, working_directory, most, inside)
    problems = [f"{path}: it cannot be read" for path in found.unreadable]

    own = [Path(options.global_path).expanduser()] if options.global_path else []
    files = _read(own, most, problems) + found.instructions
    texts = _fit(files, options.max_bytes, problems)

    candidates: list[File] = []
    for folder in folders:
        if folder in inside:
            candidates += found.skills[folder]
        else:
            paths = sorted(Path(folder).expanduser().glob("*/[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"))
            candidates += _read(paths, MAX_SKILL_BYTES + 1, problems)
    skills, invalid = select(candidates)

    sections = [
        *(f'<instructions from="{escape(path)}">\n{text}\n</instructions>' for path, text in texts),
        _environment(found.facts | options.environment),
        listing(skills),
    ]
    prompt = "\n\n".join(filter(None, sections))
    return Instructions(prompt, skills, [path for path, _ in texts], problems + invalid)


def _read(paths: Iterable[Path], most: int, problems: list[str]) -> list[File]:
    files = []
    for path in paths:
        try:
            files.append((str(path), read_regular_file(path, most)))
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
    return files


def _fit(files: list[File], room: int, problems: list[str]) -> list[tuple[str, str]]:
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
