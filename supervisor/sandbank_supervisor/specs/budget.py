"""One budget over a session's whole tree of agents."""

from dataclasses import dataclass

from pydantic import Field

from sandbank_relay.limits import AGENTS as MAX_AGENTS

from ..errors import BudgetExhausted
from .agent import MessageCount
from .base import Seconds, Spec

DEFAULT_SUBAGENTS = 50
"""Sub-agents that a session may start if it has no `max_agents`."""
DEFAULT_UNPRICED_TOKENS = 10_000_000
"""Tokens that a session without `max_tokens` may spend on models that `max_cost` cannot bound."""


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


class Limits(Spec):
    """One budget over all of a session's agents and sub-agents."""

    max_agents: int | None = Field(default=None, ge=1, le=MAX_AGENTS)
    """How many agents may ever be started. By default, the team's own and 50 sub-agents."""
    max_depth: int = Field(default=3, ge=0)
    """How deeply sub-agents may nest. The team's own agents are at depth 0."""
    max_concurrent: int = Field(default=8, ge=1)
    """How many sub-agents may work at once. Further ones wait for their turn."""
    max_tokens: int | None = Field(default=None, ge=1)
    """Uncached tokens, over all model calls. By default, 10 million on models with no price."""
    max_cost: float = Field(default=20.0, gt=0)
    """US dollars, over all model calls. A model with no known price counts as free."""
    max_messages: MessageCount = 200
    """How many messages each model agent may send, unless it has a limit of its own."""
    timeout: Seconds | None = None
    """Seconds for the whole run. Agents that are still running then end as `failure`."""


class Budget:
    """Calls that are under way when it runs out still finish, so it can be overdrawn by those."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.max_agents = limits.max_agents or MAX_AGENTS
        self.spent = Usage()
        self._unpriced_tokens = 0

    def charge(self, usage: Usage) -> None:
        self.spent += usage
        if not usage.cost:
            self._unpriced_tokens += usage.uncached_tokens

    def check(self) -> None:
        """Raise BudgetExhausted unless there is something left for a model call or a Task."""
        spent, limits = self.spent, self.limits
        if limits.max_tokens is None:
            if self._unpriced_tokens >= DEFAULT_UNPRICED_TOKENS:
                raise BudgetExhausted(
                    f"the budget is spent: {self._unpriced_tokens:,} tokens on models without a "
                    f"price, and the limit is {DEFAULT_UNPRICED_TOKENS:,} unless max_tokens is set"
                )
        elif spent.uncached_tokens >= limits.max_tokens:
            raise BudgetExhausted(
                f"the budget is spent: {spent.uncached_tokens:,} uncached tokens, "
                f"and max_tokens allows {limits.max_tokens:,}"
            )
        if spent.cost is not None and spent.cost >= limits.max_cost:
            raise BudgetExhausted(
                f"the budget is spent: ${spent.cost:.4f}, and max_cost allows ${limits.max_cost:g}"
            )
