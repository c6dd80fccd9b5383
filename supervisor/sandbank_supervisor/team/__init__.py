"""The team file: which agents a run has, and what they start with."""

from .load import TeamFileError, load_team
from .schema import Team

__all__ = ["Team", "TeamFileError", "load_team"]
