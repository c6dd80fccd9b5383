"""What an agent may do, and who approves it. `agents.guard` enforces this on a model's tools."""

from .person import Approval, Decision, Person, Question
from .rules import Need, Policy
from .terminal import TerminalPerson

__all__ = ["Approval", "Decision", "Need", "Person", "Policy", "Question", "TerminalPerson"]
