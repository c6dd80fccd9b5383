"""What the model sees of skills: a list in its prompt, and the Skill tool."""

from collections.abc import Sequence
from html import escape
from typing import Any

from pydantic_ai.toolsets import FunctionToolset

from .skill import Skill


def listing(skills: Sequence[Skill]) -> str:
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
