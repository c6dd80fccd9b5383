"""Parses SKILL.md files, lists the skills in the prompt, and provides the tool Skill."""

import codecs
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import PurePosixPath
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_ai.toolsets import FunctionToolset

from ...errors import SupervisorError

MAX_BYTES = 256 << 10
MAX_FRONT_MATTER_BYTES = 32 << 10
MAX_FRONT_MATTER_DEPTH = 16
NAME_RULE = "must be 1 to 64 of a-z, 0-9 and single hyphens between them"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)


class SkillError(SupervisorError):
    """A skill that is invalid, or could not be fetched or installed."""


def is_name(name: str) -> bool:
    return len(name) <= 64 and bool(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name))


class Skill(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    name: str
    description: str = Field(min_length=1, max_length=1024)
    license: str | None = None
    compatibility: str | None = None
    metadata: dict[str, Any] = {}
    allowed_tools: tuple[str, ...] = ()
    instructions: str
    location: str

    @field_validator("name")
    @classmethod
    def _name(cls, name: str) -> str:
        if not is_name(name):
            raise ValueError(NAME_RULE)
        return name

    @field_validator("allowed_tools", mode="before")
    @classmethod
    def _tools(cls, tools: object) -> object:
        # Spaces or commas separate the names, except in parentheses: `Bash(git add:*) Read`.
        return re.findall(r"(?:\([^()]*\)|[^\s,])+", tools) if isinstance(tools, str) else tools


def encoding_of(content: bytes) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if utf16 else "utf-8-sig"


def parse_skill(content: bytes | str, location: str) -> Skill:
    """Parse the SKILL.md at `location`, or raise SkillError. Its folder must have its name."""
    try:
        fields, body = _split(content.encode() if isinstance(content, str) else content)
        skill = Skill.model_validate({**fields, "instructions": body, "location": location})
    except ValidationError as error:
        problems = (f"{each['loc'][0]}: {each['msg']}" for each in error.errors())
        reason = "; ".join(problems).replace("Value error, ", "")
        raise SkillError(f"{location}: {reason}") from None
    except ValueError as error:
        raise SkillError(f"{location}: {error}") from None
    if skill.name != (folder := PurePosixPath(location).parent.name):
        raise SkillError(f"{location}: the name {skill.name!r} must be the folder's, {folder!r}")
    return skill


def _split(content: bytes) -> tuple[dict[str, Any], str]:
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES:,} bytes: move detail to files beside it")
    try:
        text = re.sub(r"\r\r\n|\r\n?", "\n", content.decode(encoding_of(content)))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8: save it as UTF-8") from None
    if not (found := _FRONT_MATTER.match(text)):
        raise ValueError("it must start with YAML front matter between two lines of ---")
    fields = _load_front_matter(found[1])
    if not isinstance(fields, dict):
        raise ValueError("its front matter must have the lines `name: ...` and `description: ...`")
    return {key.lower().replace("-", "_"): v for key, v in fields.items() if v != ""}, found[2]


def _load_front_matter(text: str) -> object:
    """The limits keep the YAML parser quick: its time grows with both size and depth."""
    if len(text.encode()) > MAX_FRONT_MATTER_BYTES:
        raise ValueError(f"its front matter is over {MAX_FRONT_MATTER_BYTES:,} bytes")
    text = "\n" + text.replace("\xa0", " ")
    depth = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_FRONT_MATTER_DEPTH:
                raise ValueError(f"front matter nests at most {MAX_FRONT_MATTER_DEPTH} levels deep")
        # This loader keeps every value as text, so `name: 2048` and `version: 1.10` stay as typed.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"bad YAML (a value with ': ' in it needs quotes): {error}") from None


def parse_skills(files: Iterable[tuple[str, bytes]]) -> tuple[list[Skill], list[str]]:
    """Parse (location, content) pairs into skills and errors. The first skill of a name wins."""
    skills: dict[str, Skill] = {}
    problems = []
    for location, content in files:
        try:
            skill = parse_skill(content, location)
            skills.setdefault(skill.name, skill)
        except SkillError as error:
            problems.append(str(error))
    return list(skills.values()), problems


def list_for_prompt(skills: Sequence[Skill]) -> str:
    if not skills:
        return ""
    entries = (
        f"<skill><name>{skill.name}</name><description>{escape(skill.description)}</description>"
        f"<location>{escape(skill.location)}</location></skill>"
        for skill in skills
    )
    return "\n".join(["<available_skills>", *entries, "</available_skills>"])


def skill_toolset(skills: Sequence[Skill]) -> FunctionToolset[Any]:
    by_name = {skill.name: skill for skill in skills}

    async def load(name: str) -> dict[str, object]:
        """Load the instructions of a skill. Do so before work that its description fits.

        Args:
            name: A name from <available_skills>.
        """
        if (skill := by_name.get(name)) is None:
            return {"error": f"No skill is named {name!r}. Skills: {', '.join(by_name) or 'none'}."}
        return {"instructions": skill.instructions, "allowed_tools": list(skill.allowed_tools)}

    toolset = FunctionToolset[Any]()
    toolset.add_function(load, name="Skill")
    return toolset
