"""One budget over a session's whole tree of agents."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..errors import BudgetExhausted
from .agent import MessageCount
from .base import Seconds, Spec

DEFAULT_SUBAGENTS = 50
"""How many sub-agents a session may start if `max_agents` is not given."""
DEFAULT_UNPRICED_TOKENS = 10_000_000
"""Without `max_tokens`, the limit for models that have no price, and so escape `max_cost`."""


@dataclass(frozen=True)
class Usage:
    """`cost` is in US dollars, and None while no call had a known price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    cached_tokens: int = 0
    """How many of the `input_tokens` were read from the provider's cache."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def uncached_tokens(self) -> int:
        return self.tokens - self.cached_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            sum(costs) if costs else None,
            self.cached_tokens + other.cached_tokens,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        cost = None if other.cost is None else -other.cost
        return self + Usage(-other.input_tokens, -other.output_tokens, cost, -other.cached_tokens)


def _or_none(number: Any) -> BeforeValidator:
    """TOML has no null, so a team file writes "none"."""
    return BeforeValidator(
        lambda value: None if value == "none" else value,
        json_schema_input_type=number | Literal["none"],
    )


_Positive = Annotated[int, Field(ge=1)]
_Depth = Annotated[int, Field(ge=0)]
_Dollars = Annotated[float, Field(gt=0)]


class Limits(Spec):
    """The budget that all agents share. None, or "none" in a team file, removes a limit."""

    max_agents: Annotated[_Positive | None, _or_none(_Positive)] = None
    """How many agents the run may start in total. The default is the team and 50 sub-agents."""
    max_depth: Annotated[_Depth | None, _or_none(_Depth)] = 3
    """How deeply sub-agents may nest. The team's own agents are at depth 0."""
    max_concurrent: Annotated[_Positive | None, _or_none(_Positive)] = 8
    """How many sub-agents may work at the same time. Other sub-agents wait for their turn."""
    max_tokens: Annotated[_Positive | None, _or_none(_Positive)] = None
    """The total of uncached tokens. By default, only unpriced models are limited, to 10 million."""
    max_cost: Annotated[_Dollars | None, _or_none(_Dollars)] = 20.0
    """The total cost in US dollars. If you set it, unpriced models need `max_tokens` too."""
    max_messages: Annotated[MessageCount | None, _or_none(MessageCount)] = 200
    """How many messages each model agent may send, unless it has a limit of its own."""
    timeout: Seconds | None = None
    """The time limit for the whole run. Agents that are still running then end as `failure`."""

    @property
    def max_subagents(self) -> int | None:
        return None if "max_agents" in self.model_fields_set else DEFAULT_SUBAGENTS

    @property
    def max_unpriced_tokens(self) -> int | None:
        return None if "max_tokens" in self.model_fields_set else DEFAULT_UNPRICED_TOKENS


class Budget:
    """What has been spent. Calls that have started always finish, so they can exceed the limits."""

    def __init__(self, limits: Limits, within: "Budget | None" = None) -> None:
        self.limits = limits
        self.spent = Usage()
        self.root: Budget = within.root if within else self
        """The session's own budget."""
        self._within = within
        self._unpriced_tokens = 0

    def part(self, max_tokens: int | None, max_cost: float | None) -> "Budget":
        """A budget for one Task and its descendants, whose spending counts here too."""
        messages = self.limits.max_messages
        return Budget(Limits(max_tokens=max_tokens, max_cost=max_cost, max_messages=messages), self)

    def charge(self, usage: Usage) -> None:
        self.note_earlier(usage)
        if self._within:
            self._within.charge(usage)

    def note_earlier(self, usage: Usage) -> None:
        """Count usage in this budget only, because the enclosing budget has counted it already."""
        self.spent += usage
        if not usage.cost:
            self._unpriced_tokens += usage.uncached_tokens

    @property
    def cost_left(self) -> float:
        most = math.inf if self.limits.max_cost is None else self.limits.max_cost
        own = most - (self.spent.cost or 0)
        return min(own, self._within.cost_left) if self._within else own

    @property
    def needs_prices(self) -> bool:
        """Whether the user has set a `max_cost`, and no `max_tokens` for models that escape it."""
        limits = self.limits
        if "max_cost" in limits.model_fields_set and limits.max_cost and not limits.max_tokens:
            return True
        return bool(self._within and self._within.needs_prices)

    def warning_if_unpriced(self, usage: Usage) -> str | None:
        """Tells a user who relies on `max_cost` which limit applies to this usage instead."""
        if usage.cost is not None or not usage.tokens or self.limits.max_cost is None:
            return None
        if most := self.limits.max_unpriced_tokens:
            instead = f"Such models stop at {most:,} tokens, unless you set max_tokens in [limits]."
        elif most := self.limits.max_tokens:
            instead = f"The run stops at its max_tokens, which is {most:,}."
        else:
            instead = "Its tokens have no limit either, until you set max_tokens in [limits]."
        return f"A model's price is unknown, so max_cost does not limit that model. {instead}"

    def check(self) -> None:
        """Raise BudgetExhausted unless there is something left for a model call or a Task."""
        if why := self.why_spent():
            raise BudgetExhausted(why)

    def why_spent(self) -> str | None:
        spent, limits = self.spent, self.limits
        headline = "the Task's budget is spent" if self._within else "the budget is spent"
        if (most := limits.max_unpriced_tokens) and self._unpriced_tokens >= most:
            return (
                f"{headline}: {self._unpriced_tokens:,} tokens on models without a price, "
                f"and the limit is {most:,} unless max_tokens is set"
            )
        if limits.max_tokens and spent.uncached_tokens >= limits.max_tokens:
            return (
                f"{headline}: {spent.uncached_tokens:,} uncached tokens, "
                f"and max_tokens allows {limits.max_tokens:,}"
            )
        if limits.max_cost and (spent.cost or 0) >= limits.max_cost:
            return f"{headline}: ${spent.cost:.4f}, and max_cost allows ${limits.max_cost:g}"
        return self._within.why_spent() if self._within else None
