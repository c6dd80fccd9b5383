"""One budget over a session's whole tree of agents."""

from dataclasses import dataclass, fields

from sandbank_relay.limits import AGENTS as MAX_AGENTS

from ..errors import BudgetExhausted
from .agent import MAX_MESSAGES, is_count, is_duration

DEFAULT_SUBAGENTS = 50
"""Sub-agents that a session may start if it has no `max_agents`."""


@dataclass(frozen=True)
class Usage:
    """`cost` is in US dollars, and None while no call had a known price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            sum(costs) if costs else None,
        )


@dataclass(frozen=True, kw_only=True)
class Limits:
    """docs/task.md describes each. A value that cannot work raises ValueError."""

    max_agents: int | None = None
    max_depth: int = 3
    max_concurrent: int = 8
    max_tokens: int = 10_000_000
    max_cost: float = 20.0
    max_messages: int = 200
    timeout: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            least = 0 if name in ("max_depth", "max_messages") else 1
            if unit := {"max_cost": "US dollars", "timeout": "seconds"}.get(name):
                if not is_duration(value):
                    raise ValueError(f"`{name}` must be a number of {unit} above 0, not {value!r}")
            elif not is_count(value, least=least):
                raise ValueError(f"`{name}` must be a whole number from {least}, not {value!r}")
        if self.max_agents and self.max_agents > MAX_AGENTS:
            raise ValueError(f"`max_agents` must be at most {MAX_AGENTS:,}, not {self.max_agents}")
        if self.max_messages > MAX_MESSAGES:
            raise ValueError(f"`max_messages` must be at most {MAX_MESSAGES:,}")


class Budget:
    """Calls that are under way when it runs out still finish, so it can be overdrawn by those."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.max_agents = limits.max_agents or MAX_AGENTS
        self.spent = Usage()

    def charge(self, usage: Usage) -> None:
        self.spent += usage

    def check(self) -> None:
        """Raise BudgetExhausted unless there is something left for a model call or a Task."""
        spent, limits = self.spent, self.limits
        if spent.tokens >= limits.max_tokens:
            raise BudgetExhausted(
                f"the budget is spent: {spent.tokens:,} tokens, "
                f"and max_tokens allows {limits.max_tokens:,}"
            )
        if spent.cost is not None and spent.cost >= limits.max_cost:
            raise BudgetExhausted(
                f"the budget is spent: ${spent.cost:.4f}, and max_cost allows ${limits.max_cost:g}"
            )
