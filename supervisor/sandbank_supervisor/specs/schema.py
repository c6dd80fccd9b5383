"""The JSON Schema of the team file, generated from the declarations in this package."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from .team import Team


def team_file_schema() -> dict[str, Any]:
    schema = Team.model_json_schema(schema_generator=_TomlSchema)
    return {"$schema": _TomlSchema.schema_dialect, **schema}


class _TomlSchema(GenerateJsonSchema):
    """Leaves out null, which TOML lacks, and describes each key with its field's docstring."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        table = super().model_schema(schema)
        docstrings = _field_docstrings(schema["cls"])
        for key, field in table["properties"].items():
            if key in docstrings:
                field["description"] = docstrings[key]
            if field.get("default") is None:
                field.pop("default", None)
        return table


def _field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Pydantic's `use_attribute_docstrings` would read the source at every start instead."""
    docstrings = {}
    for cls in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                    docstrings[key] = inspect.cleandoc(text)
    return docstrings
