"""What the tools' parameters share, and the times that keep a call short."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticUseDefault

#: Seconds. MCP clients commonly give up on a call after 60.
LONGEST_WAIT, RETRY_FOR, LONGEST_CALL = 25, 10, 50

T = TypeVar("T")


def _unless_null(value: object) -> object:
    if value is None:
        raise PydanticUseDefault
    return value


#: Models often send null for what they leave out, and an id as the number that it looks like.
OrNull = Annotated[T, BeforeValidator(_unless_null)]
Id = Annotated[str, Field(coerce_numbers_to_str=True)]
Json = Annotated[Any, Field(description="Text, or any JSON.")]
Timeout = Annotated[
    float,
    Field(ge=0, description=f"Seconds to wait. More than {LONGEST_WAIT} counts as that."),
    AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT)),
    BeforeValidator(_unless_null),
]
