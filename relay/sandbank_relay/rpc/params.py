"""The types of parameters, and how they are read."""

import re
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from .. import limits
from ..store.steps import numbered
from .errors import invalid_params
from .frames import NULL, Request

_NO_CONTROLS = r"^[^\x00-\x1f\x7f-\x9f]*$(?!\n)"

Name = Annotated[str, Meta(min_length=1, max_length=limits.NAME_LENGTH, pattern=_NO_CONTROLS)]
# A `Name` for a struct that calls `check_names` itself, and only if a name is not printable.
UncheckedName = Annotated[
    str,
    Meta(min_length=1, max_length=limits.NAME_LENGTH, extra_json_schema={"pattern": _NO_CONTROLS}),
]
Prefix = Annotated[str, Meta(max_length=limits.NAME_LENGTH)]
Token = Annotated[str, Meta(min_length=16, max_length=limits.NAME_LENGTH, pattern=_NO_CONTROLS)]
Duration = Annotated[float, Meta(ge=1, le=limits.DURATION_MS, description="milliseconds")]
Delay = Annotated[float, Meta(ge=0, le=limits.DURATION_MS, description="milliseconds")]
Wait = Annotated[float, Meta(description=f"milliseconds, clamped to 0..{limits.WAIT_MS}")]
Idle = Annotated[
    int, Meta(ge=0, le=limits.WAITS_OF_CALLER, description="how many waits the idle caller has")
]
Limit = Annotated[int, Meta(description=f"clamped to 1..{limits.PAGE_ITEMS}")]
Position = Annotated[int, Meta(ge=0, le=2**53 - 1)]


class Params(Struct, rename="camel", gc=False):
    """The parameters of a method that takes none, and the base of all others."""


class Named(Params):
    """The parameters of a method about one agent or one lock."""

    name: Name


P = TypeVar("P", bound=Params)


class Reader(Generic[P]):
    """Reads one method's parameters."""

    def __init__(self, type: type[P]) -> None:
        self.type = type
        self._decode = msgspec.json.Decoder(type).decode

    def read(self, params: Raw) -> P:
        try:
            return self._decode(params)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self._read_without_nulls(params)

    def read_all(self, requests: list[Request]) -> list[P] | None:
        """The parameters of each request, or None if any of them needs a closer look."""
        try:
            return [self._decode(request.params) for request in requests]
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def _read_without_nulls(self, params: Raw) -> P:
        """Tries again with null values treated as absent, and explains what is still wrong."""
        try:
            given = msgspec.json.decode(params, type=dict[str, Raw] | tuple[()] | None)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise invalid_params(
                "`params` must be an object, because parameters are passed by name"
            ) from None
        present = {name: value for name, value in dict(given or {}).items() if value != NULL}
        try:
            return self._decode(msgspec.json.encode(present))
        except msgspec.DecodeError as error:
            pattern = f"matching regex {_NO_CONTROLS!r}"
            problem = str(error).replace(pattern, "without control characters")
            raise invalid_params(problem.replace("`$.", "`")) from None
        except UnicodeDecodeError:
            names = (name for name, value in present.items() if b"\xff" in bytes(value))
            raise invalid_params(
                f"the text of `{'`, `'.join(names)}` has a lone surrogate"
            ) from None


def check_names(**names: str | None) -> None:
    """Refuses control characters as the pattern of `Name` does. Call it in `__post_init__`."""
    for field, name in names.items():
        if name and not re.match(_NO_CONTROLS, name):
            raise ValueError(f"Expected `str` matching regex {_NO_CONTROLS!r} - at `$.{field}`")


def page_size(limit: int) -> int:
    return min(max(limit, 1), limits.PAGE_ITEMS)


def serial_numbers(ids: list[str]) -> list[int]:
    """Converts ids to numbers, and skips any id that the relay cannot have given out."""
    return [int(id) for id in ids if id.isdecimal() and id.isascii() and len(id) < 16]


def serial_key(id: str) -> str:
    """Returns the key of the numbered record with this id, or "" if the id is not valid."""
    return "".join(numbered("", number) for number in serial_numbers([id]))
