"""The two ways to give an agent's result a type: a JSON Schema, or in Python any type."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, PydanticUserError, TypeAdapter, ValidationInfo
from pydantic.json_schema import SkipJsonSchema

from .base import team_folder

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


def schema_validator(schema: Mapping[str, Any]) -> "Validator":
    """Its registry is empty, so that a `$ref` never makes the supervisor fetch anything."""
    from jsonschema import Draft202012Validator, validators  # They take a while to load.
    from referencing import Registry

    kind = validators.validator_for(schema, default=Draft202012Validator)
    return kind(schema, registry=Registry())


def _references(schema: object) -> Iterator[str]:
    if isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str):
        yield reference
    if isinstance(schema, Mapping | list):
        for part in schema.values() if isinstance(schema, Mapping) else schema:
            yield from _references(part)


def _check_schema(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    from jsonschema import SchemaError

    try:
        schema_validator(schema).check_schema(dict(schema))
    except SchemaError as error:
        raise ValueError(
            f"this is not a valid JSON Schema: at {error.json_path}, {error.message}"
        ) from None
    if outside := [each for each in _references(schema) if not each.startswith("#")]:
        raise ValueError(f"the $ref {outside[0]!r} leads out of the schema: put it under $defs")
    return schema


def _check_type(output_type: Any, info: ValidationInfo) -> Any:
    if team_folder(info):
        raise ValueError("this option is only for Python. In a team file, use `result_schema`")
    try:
        if output_type is not None:
            TypeAdapter(output_type).json_schema()
    except (PydanticUserError, NameError, SyntaxError):
        raise ValueError("expected a type that pydantic can read from JSON") from None
    return output_type


ResultSchema = Annotated[Mapping[str, Any], AfterValidator(_check_schema)]
OutputType = Annotated[SkipJsonSchema[Any], AfterValidator(_check_type)]
