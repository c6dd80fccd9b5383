"""The relay's log. Records have structured fields, and never hold data that callers have sent."""

import asyncio
import json
import logging
import traceback
from typing import Any

from .settings import Settings
from .shapes import timestamp


def logger_for(name: str) -> logging.Logger:
    """Returns a logger that removes exceptions' messages, even for a host program's handlers."""
    logger = logging.getLogger(name)
    logger.addFilter(_withhold_exception_texts)
    return logger


def fields(**values: object) -> dict[str, object]:
    """Builds the `extra` argument of a logging call."""
    return {"fields": values}


def log_to_stderr(settings: Settings) -> None:
    """Sets up the log of `sandbank serve`. Libraries stay at WARNING, as they log data below it."""
    handler = logging.StreamHandler()
    handler.addFilter(_withhold_exception_texts)
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    level = settings.log_level.upper()
    handler.setLevel(level)
    logging.basicConfig(handlers=[handler])
    logging.getLogger(__package__).setLevel(level)
    logging.captureWarnings(True)


def log_loop_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """The loop's own handler would print the arguments of the callback or task."""
    logger_for(__name__).error("A task or callback failed", exc_info=context.get("exception"))


def _withhold_exception_texts(record: logging.LogRecord) -> bool:
    """An exception's text may quote a payload or a token. Its type and place cannot."""
    error = record.exc_info[1] if record.exc_info else None
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    if chain:
        record.exc_text = "\nwhich led to:\n".join(map(_outline, reversed(chain)))
    record.exc_info = None
    return True


def _outline(error: BaseException) -> str:
    places = "".join(traceback.format_tb(error.__traceback__))
    name = type(error).__qualname__
    if isinstance(error, OSError) and isinstance(error.errno, int):
        name += f" (errno {error.errno})"
    return f"Traceback (most recent call last):\n{places}{name}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": timestamp(int(record.created * 1000)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        return json.dumps(entry | {"traceback": record.exc_text} if record.exc_text else entry)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [timestamp(int(record.created * 1000)), record.levelname, record.getMessage()]
        words += [f"{k}={json.dumps(v)}" for k, v in getattr(record, "fields", {}).items()]
        return "\n".join(filter(None, [" ".join(words), record.exc_text]))
