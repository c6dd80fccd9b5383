"""The ways in which a model ends its work."""

from pydantic import BaseModel, Field
from pydantic_ai import ToolOutput
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ModelResponse

_BROKEN_OFF = {
    "length": "its answer was cut off at the limit on output tokens",
    "content_filter": "its answer was stopped by the provider's content filter",
    "error": "its answer was broken off by an error at the provider",
}


class GivingUp(BaseModel):
    reason: str = Field(description="What stands in the way.")


FAIL = ToolOutput(GivingUp, name="Fail", description="End your work as a failure.")
"""It touches nothing, so every model has it, whatever its `tools` and its policy."""


def check_whole(answer: ModelResponse) -> None:
    """pydantic-ai takes any text for an answer, even one that the model did not finish."""
    if why := _BROKEN_OFF.get(answer.finish_reason or ""):
        raise UnexpectedModelBehavior(why)
