"""What an agent may do, and whom it asks. `agents.guard` holds a model's tools to it."""

from .person import Approval, NobodyThere, Option, Person, Question
from .rules import ApprovalRule, Grant, Need, Policy
from .terminal import TerminalPerson

__all__ = [
    "Approval",
    "ApprovalRule",
    "Grant",
    "Need",
    "NobodyThere",
    "Option",
    "Person",
    "Policy",
    "Question",
    "TerminalPerson",
]
