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
    from referencing import Registry

    return _validator_class(schema)(schema, registry=Registry())


def _validator_class(schema: Mapping[str, Any]) -> "type[Validator]":
    from jsonschema import Draft202012Validator, validators  # They take a while to load.

    names_a_draft = isinstance(schema.get("$schema"), str)
    return validators.validator_for(schema if names_a_draft else {}, default=Draft202012Validator)


def _texts_of(keyword: str, schema: object) -> Iterator[str]:
    """The text that this keyword has, at each place in the schema where it has one."""
    if isinstance(schema, Mapping) and isinstance(text := schema.get(keyword), str):
        yield text
    if isinstance(schema, Mapping | list):
        for part in schema.values() if isinstance(schema, Mapping) else schema:
            yield from _texts_of(keyword, part)


def _check_schema(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    from jsonschema import SchemaError

    try:
        _validator_class(schema).check_schema(dict(schema))
    except SchemaError as error:
        raise ValueError(
            f"this is not a valid JSON Schema: at {error.json_path}, {error.message}"
        ) from None
    # Inside a part that has its own `$id`, a pointer starts from that part instead of the top.
    starts_at_top = not any(_texts_of("$id", list(schema.values())))
    for reference in _texts_of("$ref", schema):
        if not reference.startswith("#"):
            raise ValueError(f"the $ref {reference!r} leads out of the schema: put it under $defs")
        if reference.startswith("#/") and starts_at_top and not _leads_somewhere(reference, schema):
            raise ValueError(f"the $ref {reference!r} leads nowhere: the schema has no such part")
    return schema


def _leads_somewhere(pointer: str, schema: Mapping[str, Any]) -> bool:
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable

    try:
        Registry().resolver_with_root(Resource.opaque(schema)).lookup(pointer)
    except (Unresolvable, ValueError, TypeError):
        return False
    return True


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
