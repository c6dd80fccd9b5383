"""Skills: instructions that a model loads when it needs them."""

from .install import fetch_skill, install_skills
from .skill import Skill, SkillError, skill_toolset

__all__ = ["Skill", "SkillError", "fetch_skill", "install_skills", "skill_toolset"]
