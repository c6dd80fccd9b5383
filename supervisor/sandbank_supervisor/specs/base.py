"""What all specs are built from: a strict base model, common value types, and error messages."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import ErrorDetails

from ..sandboxes.registry import check_provider_name

MAX_NAME = 500
"""Leaves room for a replica's number within the relay's 512 characters."""
NAME_RULE = f"1 to {MAX_NAME} characters, no control characters and no space at either end"
_DURATION = r"^([0-9]+(?:\.[0-9]+)?) *([smhdSMHD])$"
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
"""`${NAME}` or `${NAME:-default}`."""

KeyPath = tuple[str | int, ...]
"""The keys and list positions that lead to a value, such as ("jobs", 2, "title")."""


class Mistake(NamedTuple):
    key: KeyPath
    message: str

    def __str__(self) -> str:
        """Such as `jobs[2].title: this key is required`."""
        dotted = ""
        for step in self.key:
            if isinstance(step, int):
                dotted += f"[{step}]"
            else:
                dotted += f".{step}" if re.fullmatch(r"[\w-]+", step) else f".{step!r}"
        return f"{dotted.removeprefix('.')}: {self.message}" if dotted else self.message


class Spec(BaseModel):
    """Immutable options. A value of the wrong type is refused, and never converted."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )

    def __init__(self, subject: str = "", /, **values: Any) -> None:
        """Raises ValueError, with a message that starts with `subject`."""
        with plain_errors(type(self), subject):
            super().__init__(**values)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        # Our constructors are for Python callers. If pydantic called them for the tables of a
        # team file too, a mistake would lose its key, and validators would lose their context.
        cls.__pydantic_custom_init__ = False

    def given(self) -> dict[str, Any]:
        """The fields that were set explicitly, without those left at their defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}


def team_folder(info: ValidationInfo) -> Path | None:
    """The team file's folder, or None if the value being validated came from Python."""
    return info.context if isinstance(info.context, Path) else None


def expect(description: str) -> WrapValidator:
    """Gives a union one error message, where pydantic would give one for each alternative."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}") from None

    return WrapValidator(validate)


def is_name(name: str) -> bool:
    return (
        0 < len(name) <= MAX_NAME
        and name == name.strip()
        and not any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    )


def not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("this cannot be empty")
    return text


def _shell_line(line: str) -> str:
    if "\0" in line:
        raise ValueError("a shell line cannot contain a NUL character")
    return line


def _provider_name(name: str) -> str:
    check_provider_name(name.lower())
    return name.lower()


def parse_duration(text: str) -> float:
    """The seconds in a text such as "90s", "10m", "1.5h" or "7d"."""
    if not (found := re.fullmatch(_DURATION, text)):
        raise ValueError('expected a number, or a duration such as "90s", "10m", "12h" or "7d"')
    return float(found[1]) * _SECONDS_IN[found[2].lower()]


def _duration_in(unit: str) -> BeforeValidator:
    """Lets a number of this unit also be given as a text such as "10m"."""

    def convert(value: object) -> object:
        return parse_duration(value) / _SECONDS_IN[unit] if isinstance(value, str) else value

    number, text = Annotated[float, Field(gt=0)], Annotated[str, Field(pattern=_DURATION)]
    return BeforeValidator(convert, json_schema_input_type=number | text)


def expand_variables(text: str) -> str:
    return VARIABLE.sub(_value_of_variable, text)


def _value_of_variable(variable: re.Match[str]) -> str:
    value: str | None = os.environ.get(variable["name"]) or variable["default"]
    if value is None:
        raise ValueError(f"the environment variable {variable['name']} is not set")
    return value


def check_path(path: object) -> str | os.PathLike[str]:
    """Returns the caller's own object, where pydantic would turn it into a plain path."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected a path, found {_kind_of(path)}")
    return path


def _folder(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    if not os.path.isdir(path):
        raise ValueError(f"there is no folder at {os.path.abspath(path)}")
    return path


def _host_path(path: str | os.PathLike[str], info: ValidationInfo) -> str:
    return os.path.join(team_folder(info) or "", os.path.expanduser(path))


Text = Annotated[str, AfterValidator(not_blank)]
ShellLine = Annotated[str, AfterValidator(_shell_line)]
Command = Annotated[ShellLine, AfterValidator(not_blank)]
Providers = Annotated[Sequence[Annotated[str, AfterValidator(_provider_name)]], Field(min_length=1)]
Seconds = Annotated[float, Field(gt=0), _duration_in("s")]
Minutes = Annotated[float, Field(gt=0), _duration_in("m")]
AnyPath = Annotated[Any, PlainValidator(check_path, json_schema_input_type=str)]
Folder = Annotated[AnyPath, AfterValidator(_folder)]
HostPath = Annotated[AnyPath, AfterValidator(_host_path)]
"""A path in which `~` is expanded. In a team file, it is relative to the file's folder."""


_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a table",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list in [brackets]",
    "sequence_str": "a list in [brackets]",
    "tuple_type": "a list in [brackets]",
    "string_type": 'a string in "quotes"',
}
_BOUNDS = {"greater_than": "above", "greater_than_equal": "at least", "less_than_equal": "at most"}
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a fraction",
    str: "a string",
    list: "a list",
    dict: "a table",
}


@contextmanager
def plain_errors(model: type[BaseModel], subject: str = "") -> Iterator[None]:
    """Turns pydantic's ValidationError into an ordinary exception with our own message."""
    try:
        yield
    except ValidationError as failure:
        errors = failure.errors()
        message = "; ".join(str(Mistake(key_of(each), explain(each, model))) for each in errors)
        # A wrong keyword is a TypeError, as for any function. UnknownProvider keeps its class.
        cause = errors[0].get("ctx", {}).get("error")
        kind: type[Exception] = type(cause) if isinstance(cause, ValueError) else ValueError
        if errors[0]["type"] == "extra_forbidden" and len(errors[0]["loc"]) == 1:
            kind = TypeError
        raise kind(f"{subject}: {message}" if subject else message) from None


def key_of(error: ErrorDetails) -> KeyPath:
    return tuple(step for step in error["loc"] if step != "[key]")


def explain(error: ErrorDetails, model: type[BaseModel]) -> str:
    """What is wrong, in plain words. Only numbers are repeated, because a text may be a secret."""
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        if nearest := nearest_key(model, error["loc"]):
            return f"unknown key. Did you mean {nearest!r}?"
        return f"unknown key. The keys here are: {', '.join(_keys_at(model, error['loc'][:-1]))}"
    if kind == "missing":
        return "this key is required"
    if kind in ("too_short", "string_too_short"):
        return "this cannot be empty"
    if kind == "too_long":
        return f"this can have at most {context['max_length']:,} items"
    if kind == "value_error":
        return str(context["error"])
    if kind in _BOUNDS:
        (bound,) = context.values()
        return f"must be {_BOUNDS[kind]} {bound:,.15g}, not {value!r}"
    if kind in ("model_type", "is_instance_of"):
        name = context.get("class_name") or context["class"]
        expected = _EXPECTED["list_type"] if name == "Sequence" else f"a {name} object"
        return f"expected {expected}, found {_kind_of(value)}"
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, found {_kind_of(value)}"
    return error["msg"].removeprefix("Input ")


def nearest_key(model: type[BaseModel], key: KeyPath) -> str | None:
    """The known key that a mistyped one most resembles."""
    nearest = difflib.get_close_matches(str(key[-1]).lower(), _keys_at(model, key[:-1]), n=1)
    return nearest[0] if nearest else None


def _keys_at(annotation: Any, path: KeyPath) -> list[str]:
    """The field names of the model that `path` leads to."""
    arguments = [each for each in get_args(annotation) if each is not ...]
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _keys_at(arguments[0], path)
    if not path:
        return list(annotation.model_fields)
    # A step into a mapping or a sequence leads to the type of its items.
    inner = arguments[-1] if arguments else annotation.model_fields[path[0]].annotation
    return _keys_at(inner, path[1:])


def _kind_of(value: object) -> str:
    return _KINDS.get(type(value)) or ("None" if value is None else f"a {type(value).__name__}")
