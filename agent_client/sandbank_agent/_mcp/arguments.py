"""What the tools' parameters share, and the times that keep a call short."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

#: Seconds. MCP clients commonly give up on a call after 60.
LONGEST_WAIT, RETRY_FOR, LONGEST_CALL = 25, 10, 50

Json = Annotated[Any, Field(description="Text, or any JSON.")]
Timeout = Annotated[
    float,
    Field(ge=0, description=f"Seconds to wait. More than {LONGEST_WAIT} counts as that."),
    AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT)),
]
