"""Skills: instructions that a model loads when it needs them."""

from .install import install_skills
from .remote import fetch_skill
from .skill import Skill, SkillError, parse_skill
from .tool import skill_toolset

__all__ = ["Skill", "SkillError", "fetch_skill", "install_skills", "parse_skill", "skill_toolset"]
