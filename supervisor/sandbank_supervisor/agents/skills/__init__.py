"""Skills: instructions that a model loads when it needs them."""

from .install import install_skills
from .remote import fetch_skill
from .skill import Skill, SkillError
from .tool import skill_toolset

__all__ = ["Skill", "SkillError", "fetch_skill", "install_skills", "skill_toolset"]
