"""Every error that a caller can get."""

from typing import Any

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
UNKNOWN_METHOD = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REFUSED = -32000

_CAUSES = {
    PARSE_ERROR: "parse_error",
    INVALID_REQUEST: "invalid_request",
    UNKNOWN_METHOD: "unknown_method",
    INVALID_PARAMS: "invalid_params",
    INTERNAL_ERROR: "internal",
}


class RpcError(Exception):
    """An error object, and the HTTP status of a request that fails with it."""

    def __init__(self, code: int, message: str, /, status: int = 200, **data: Any) -> None:
        super().__init__(message)
        self.status = status
        self.reason: str | None = data.get("reason")
        self.cause = self.reason or _CAUSES[code]  # a label for metrics and logs
        self.body = {"code": code, "message": message} | ({"data": data} if data else {})


def refused(reason: str, message: str, /, **data: Any) -> RpcError:
    return RpcError(REFUSED, message, reason=reason, **data)


def invalid_params(message: str) -> RpcError:
    return RpcError(INVALID_PARAMS, f"Invalid params: {message}")


def over_limit(what: str, limit: int, remedy: str) -> RpcError:
    return refused("limit", f"The limit of {limit:,} {what} is reached: {remedy}", limit=limit)


def no_session_id() -> RpcError:
    return RpcError(INVALID_REQUEST, "The header X-Session-Id is missing", status=400)


def unauthorized() -> RpcError:
    """The message is the same for every cause, so it does not reveal which sessions exist."""
    message = "Unauthorized: check the session id, the sandbox name and the token"
    return RpcError(INVALID_REQUEST, message, status=403, reason="unauthorized")


def unavailable(
    cause: str = "The relay's store is unreachable or full (the relay's log has the cause)",
) -> RpcError:
    return RpcError(REFUSED, f"{cause}: try again", status=503, reason="unavailable")


def too_large(limit: int) -> RpcError:
    message = f"The request is larger than {limit:,} bytes: send it in parts"
    return RpcError(INVALID_REQUEST, message, status=413, reason="too_large", limit=limit)


def internal() -> RpcError:
    return RpcError(INTERNAL_ERROR, "Internal error: the relay's log has the details")
