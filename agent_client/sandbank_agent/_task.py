"""Task from inside a sandbox: a question to the orchestrator, which the supervisor answers."""

from __future__ import annotations

from contextlib import suppress

from ._times import Deadline
from .errors import SandbankError, TaskRefused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._client import AsyncClient

REQUEST = "sandbank.task"
CANCEL = "sandbank.task.cancel"


async def delegate(
    client: AsyncClient, request: dict[str, Any], timeout: float | None
) -> dict[str, Any]:
    deadline = Deadline(timeout)
    # As a steer, it has room in the inbox however much mail the orchestrator leaves unread.
    question = {"to": "orchestrator", "type": REQUEST, "payload": request, "priority": "steer"}
    id = (await client.call("message.send", ask=True, **question))["id"]
    try:
        if not (reply := await client._poll("message.await", "reply", deadline, id=id)):
            raise TimeoutError(f"the Task did not end within {timeout} s, and is cancelled")
    except (SandbankError, GeneratorExit):
        raise
    except BaseException:
        with suppress(SandbankError):
            await client.send("orchestrator", CANCEL, id, priority="steer")
        raise
    answer: dict[str, Any] = reply["payload"]
    if "refused" in answer:
        raise TaskRefused(answer["refused"])
    return answer
