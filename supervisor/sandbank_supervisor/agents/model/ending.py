"""The ways in which a model ends its work."""

from pydantic import BaseModel, Field
from pydantic_ai import ModelRetry, RunContext, ToolOutput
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


async def whole_answer(ctx: RunContext[None], answer: str | GivingUp) -> str | GivingUp:
    """pydantic-ai takes any text for an answer, even a blank one or one that was not finished."""
    if isinstance(answer, str):
        last = next(each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
        if why := _BROKEN_OFF.get(last.finish_reason or ""):
            raise UnexpectedModelBehavior(why)
        if not answer.strip():
            raise ModelRetry("You said nothing. Go on with your work, answer, or call Fail.")
    return answer
