"""Parses SKILL.md files, lists the skills in the prompt, and provides the tool Skill."""

from collections.abc import Iterable, Sequence
from html import escape, unescape
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from ...errors import SupervisorError
from ...front_matter import names_in, split_front_matter

if TYPE_CHECKING:
    from pydantic_ai.toolsets import FunctionToolset

MAX_NAME = 128
MAX_DESCRIPTION = 2048
"""The most characters of a name and of a description that go into the prompt."""
HOW_TO_LOAD = (
    "Before you do work that fits a skill's description, load the skill with the tool Skill. If "
    "you have no such tool, read the file at the skill's location."
)


class SkillError(SupervisorError):
    """A skill that is invalid, or could not be fetched or installed."""


class Skill(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    name: str
    description: str
    license: str | None = None
    compatibility: str | None = None
    metadata: dict[str, Any] = {}
    allowed_tools: tuple[str, ...] = ()
    disable_model_invocation: bool = False
    """If true, the skill is for people alone, so a model can neither see nor load it."""
    instructions: str
    location: str

    @property
    def folder_name(self) -> str:
        return PurePosixPath(self.location).parent.name


def parse_skill(content: bytes | str, location: str) -> Skill:
    """Parse the SKILL.md at `location`, or raise SkillError. Only a description is required."""
    try:
        fields, body = split_front_matter(content.encode() if isinstance(content, str) else content)
    except ValueError as error:
        raise SkillError(f"{location}: {error}") from None

    def text(key: str) -> str:
        return value.strip() if isinstance(value := fields.get(key), str) else ""

    if not text("description"):
        raise SkillError(f"{location}: it needs a `description` that says when to use it")
    metadata = fields.get("metadata")
    return Skill(
        name=" ".join(text("name").split())[:MAX_NAME] or PurePosixPath(location).parent.name,
        description=text("description"),
        license=text("license") or None,
        compatibility=text("compatibility") or None,
        metadata=metadata if isinstance(metadata, dict) else {},
        allowed_tools=tuple(names_in(fields.get("allowed_tools", ""))),
        disable_model_invocation=text("disable_model_invocation").lower() in ("true", "yes", "on"),
        instructions=body,
        location=location,
    )


def parse_skills(files: Iterable[tuple[str, bytes]]) -> tuple[list[Skill], list[str]]:
    """Parse (location, content) pairs into the skills that a model may use, and errors.

    Of several skills with the same name and folder name, the first wins. If only the name is
    the same, they are different skills, and the later goes by the name of its folder.
    """
    skills: dict[str, Skill] = {}
    problems = []
    for location, content in files:
        try:
            skill = parse_skill(content, location)
        except SkillError as error:
            problems.append(f"skipped the skill {error}")
            continue
        for name in (skill.name, skill.folder_name):
            first = skills.setdefault(name, skill.model_copy(update={"name": name}))
            if first.folder_name == skill.folder_name:
                break
        else:
            problems.append(f"skipped the skill {location}: {first.location} has the same name")
    return _for_models(skills.values()), problems


def _for_models(skills: Iterable[Skill]) -> list[Skill]:
    return [skill for skill in skills if not skill.disable_model_invocation]


def list_for_prompt(skills: Sequence[Skill], introduction: str = HOW_TO_LOAD) -> str:
    if not skills:
        return ""
    entries = (
        f"<skill><name>{escape(skill.name, quote=False)}</name>"
        f"<description>{escape(skill.description[:MAX_DESCRIPTION])}</description>"
        f"<location>{escape(skill.location)}</location></skill>"
        for skill in skills
    )
    return "\n".join([introduction, "<available_skills>", *entries, "</available_skills>"])


def skill_toolset(skills: Sequence[Skill]) -> "FunctionToolset[Any]":
    """The tool Skill, with which a pydantic-ai agent loads the instructions of these skills."""
    from pydantic_ai.toolsets import FunctionToolset  # Coding agents use skills without it.

    by_name = {skill.name: skill for skill in _for_models(skills)}

    async def load(name: str) -> dict[str, object]:
        """Load a skill's instructions. Call this before work that fits the skill's description.

        Args:
            name: A name from <available_skills>.
        """
        if (skill := by_name.get(unescape(name))) is None:
            return {"error": f"No skill is named {name!r}. Skills: {', '.join(by_name) or 'none'}."}
        return {"instructions": skill.instructions, "allowed_tools": list(skill.allowed_tools)}

    toolset = FunctionToolset[Any]()
    toolset.add_function(load, name="Skill")
    return toolset
