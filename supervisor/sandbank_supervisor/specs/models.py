"""The types of the options that say which model does the work, and how it is set."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from .base import not_blank
from .own_tools import is_pydantic_ai


def _model(value: object) -> object:
    if isinstance(value, str):
        return not_blank(value)
    if not is_pydantic_ai(value, "models", "Model"):
        raise ValueError('expected a string in "quotes", or in Python a pydantic-ai model')
    return value


def name_of_model(model: Any) -> str | None:
    return model if isinstance(model, str | None) else str(model.model_id)


ModelOption = Annotated[Any, PlainValidator(_model, json_schema_input_type=str)]
"""A model's name, or a pydantic-ai `Model`."""
ModelSettings = Mapping[str, Any]
"""pydantic-ai's `ModelSettings`. Their keys are checked once that package has been loaded."""
