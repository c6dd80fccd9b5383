"""What the providers refuse in a request, with the words in which they refuse it.

Each `check_*` function takes a request's body and raises `Invalid`. The rules and the messages are
those that the providers document, or that their users quote in bug reports.
"""

import json
import re

from jsonschema import Draft202012Validator, SchemaError

COMBINATORS = ("anyOf", "oneOf", "allOf")


class Invalid(Exception):
    """A request that the provider answers with status 400."""

    def __init__(self, message, code=None):
        super().__init__(message)
        self.message, self.code = message, code


def _require(condition, message, code=None):
    if not condition:
        raise Invalid(message, code)


def _repeated(values):
    values = list(values)
    return [value for n, value in enumerate(values) if value in values[:n]]


def _nodes(schema, path=()):
    """Each part of a schema that describes a value, with the keys that lead to it."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for key in ("properties", "$defs"):
        for name, child in schema.get(key, {}).items():
            yield from _nodes(child, (*path, key, name))
    for key in COMBINATORS:
        for index, child in enumerate(schema.get(key, ())):
            yield from _nodes(child, (*path, key, str(index)))
    yield from _nodes(schema.get("items"), (*path, "items"))


_valid_schemas = set()


def _is_json_schema(schema):
    """Remembers the schemas that passed, because a check takes milliseconds."""
    if (text := json.dumps(schema)) not in _valid_schemas:
        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError:
            return False
        _valid_schemas.add(text)
    return True


def _has_type(node):
    return bool(node.keys() & {"type", "$ref", *COMBINATORS})


# Anthropic


def check_messages(body):
    _require("max_tokens" in body, "max_tokens: Field required")
    _check_anthropic_tools(body.get("tools", ()))
    turns = []  # The API joins consecutive messages of one role.
    for message in body["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        _require(blocks, f"messages.{len(turns)}: all messages must have non-empty content")
        if turns and turns[-1][0] == message["role"]:
            turns[-1][1].extend(blocks)
        else:
            turns.append((message["role"], list(blocks)))
    used, waiting = set(), []
    for index, (role, blocks) in enumerate(turns):
        if role == "system":
            continue
        for place, block in enumerate(blocks):
            _check_block(block, f"messages.{index}.content.{place}", used, waiting)
        # The results must come first in their message.
        answered = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
        _require_results(index, [id for id in waiting if id not in answered])
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    _require_results(len(turns), waiting)
    marks = json.dumps(body).count('"cache_control": {')
    _require(
        marks <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {marks}."
    )


def _check_block(block, at, used, waiting):
    match block["type"]:
        case "text":
            _require(block["text"], "messages: text content blocks must be non-empty")
            _require(
                block["text"].strip(),
                "messages: text content blocks must contain non-whitespace text",
            )
        case "tool_use":
            _require(
                isinstance(block["input"], dict),
                f"{at}.tool_use.input: Input should be a valid dictionary",
            )
            _require(
                re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]),
                f"{at}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'",
            )
            _require(block["id"] not in used, f"{at}: `tool_use` ids must be unique")
            used.add(block["id"])
        case "tool_result":
            for inner in block["content"] if isinstance(block.get("content"), list) else ():
                _check_block(inner, at, used, waiting)
            _require(
                block["tool_use_id"] in waiting,
                f"{at}: unexpected `tool_use_id` found in `tool_result` blocks: "
                f"{block['tool_use_id']}. Each `tool_result` block must have a corresponding "
                "`tool_use` block in the previous message.",
            )


def _require_results(index, missing):
    _require(
        not missing,
        f"messages.{index - 1}: `tool_use` ids were found without `tool_result` blocks immediately "
        f"after: {', '.join(missing)}. Each `tool_use` block must have a corresponding "
        "`tool_result` block in the next message.",
    )


def _check_anthropic_tools(tools):
    _require(not _repeated(tool["name"] for tool in tools), "tools: Tool names must be unique.")
    for index, tool in enumerate(tools):
        if (schema := tool.get("input_schema")) is None:  # One of the provider's own tools.
            continue
        at = f"tools.{index}.custom"
        _require(
            re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]),
            f"{at}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'",
        )
        _require(schema.get("type") == "object", f"{at}.input_schema.type: Field required")
        _require(
            not schema.keys() & {*COMBINATORS},
            f"{at}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top "
            "level",
        )
        _require(
            _is_json_schema(schema),
            f"{at}.input_schema: JSON schema is invalid. It must match JSON Schema draft 2020-12",
        )
    strict = [tool["input_schema"] for tool in tools if tool.get("strict")]
    objects = [node for schema in strict for _, node in _nodes(schema) if "properties" in node]
    optional = sum(len(each["properties"].keys() - each.get("required", ())) for each in objects)
    unions = sum(
        "anyOf" in parameter or isinstance(parameter.get("type"), list)
        for each in objects
        for parameter in each["properties"].values()
    )
    _require(len(strict) <= 20, f"Too many strict tools ({len(strict)}).")
    _require(
        optional <= 24,
        f"Schemas contains too many optional parameters ({optional}), which would make grammar "
        "compilation inefficient. Reduce the number of optional parameters in your tool schemas "
        "(limit: 24).",
    )
    _require(
        unions <= 16,
        f"Schemas contains too many parameters with union types ({unions} parameters with type "
        "arrays or anyOf). This causes exponential compilation cost. Reduce the number of nullable "
        "or union-typed parameters (limit: 16 parameters with unions).",
    )


# OpenAI


def check_responses(body):
    _check_functions([tool for tool in body.get("tools", ()) if tool["type"] == "function"])
    items = [] if isinstance(body["input"], str) else body["input"]
    for id in _repeated(item["id"] for item in items if item.get("id")):
        raise Invalid(
            f"Duplicate item found with id {id}. Remove duplicate items from your input and try "
            "again."
        )
    waiting, used = [], set()
    for item in items:
        if item.get("type") == "function_call":
            _check_call(item["call_id"], item["arguments"], used)
            waiting.append(item["call_id"])
        elif item.get("type") == "function_call_output":
            _require(
                item["call_id"] in waiting,
                f"No tool call found for function call output with call_id {item['call_id']}.",
            )
            waiting.remove(item["call_id"])
    for id in waiting:
        raise Invalid(f"No tool output found for function call {id}.")


def check_chat(body):
    _check_functions([tool["function"] for tool in body.get("tools", ())])
    waiting, used = [], set()
    for message in [*body["messages"], {"role": "the end"}]:
        if message["role"] == "tool":
            _require(
                message["tool_call_id"] in waiting,
                "Invalid parameter: messages with role 'tool' must be a response to a preceeding "
                "message with 'tool_calls'.",
            )
            waiting.remove(message["tool_call_id"])
            continue
        _require(
            not waiting,
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. The following tool_call_ids did not have response messages: "
            + ", ".join(waiting),
        )
        for call in message.get("tool_calls") or ():
            _check_call(call["id"], call["function"]["arguments"], used)
            waiting.append(call["id"])
        _require(
            message["role"] != "assistant" or waiting or message.get("content") is not None,
            "Invalid value for 'content': expected a string, got null.",
        )


def _check_call(id, arguments, used):
    """Servers that are compatible with OpenAI's, such as DeepSeek's and vLLM, add these rules."""
    _require(id not in used, f"Duplicate value for 'tool_call_id' of {id}")
    used.add(id)
    try:
        is_object = isinstance(json.loads(arguments), dict)
    except ValueError:
        is_object = False
    _require(is_object, f"invalid function arguments json string, tool_call_id: {id}")


def _check_functions(functions):
    _require(
        len(functions) <= 128,
        "Invalid 'tools': array too long. Expected an array with maximum length 128, but got an "
        f"array with length {len(functions)} instead.",
        "array_above_max_length",
    )
    for index, function in enumerate(functions):
        _require(
            re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", function["name"]),
            f"Invalid 'tools[{index}].name': string does not match pattern. Expected a string that "
            "matches the pattern '^[a-zA-Z0-9_-]+$'.",
            "invalid_value",
        )
        schema = function.get("parameters") or {"type": "object"}
        for problem in _openai_schema_problems(schema, function.get("strict")):
            message = f"Invalid schema for function '{function['name']}': {problem}"
            raise Invalid(message, "invalid_function_parameters")


def _openai_schema_problems(schema, is_strict):
    if schema.get("type") != "object" or schema.keys() & {*COMBINATORS, "enum", "not"}:
        yield (
            "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at "
            "the top level."
        )
    if not _is_json_schema(schema):
        yield "it is not valid under any of the given schemas."
    for path, node in _nodes(schema):
        context = f"In context={path}, "
        if node.get("type") == "array" and "items" not in node:
            yield context + "array schema missing items."
        if not is_strict:
            continue
        if not _has_type(node):
            yield context + "schema must have a 'type' key."
        for key in node.keys() & {"oneOf", "allOf", "not"}:
            yield context + f"'{key}' is not permitted."
        if node.get("type") == "object":
            if node.get("additionalProperties") is not False:
                yield context + "'additionalProperties' is required to be supplied and to be false."
            for name in node.get("properties", {}).keys() - node.get("required", ()):
                yield (
                    context + "'required' is required to be supplied and to be an array including "
                    f"every key in properties. Missing '{name}'."
                )


# Google


def function_declarations(body):
    return [each for tool in body.get("tools", ()) for each in tool.get("functionDeclarations", ())]


def check_gemini(body):
    functions = function_declarations(body)
    for name in _repeated(function["name"] for function in functions):
        raise Invalid(f"Duplicate function declaration found: {name}")
    for index, function in enumerate(functions):
        at = f"* GenerateContentRequest.tools[0].function_declarations[{index}]"
        _require(
            re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,63}", function["name"]),
            f"{at}.name: Invalid function name. Must start with a letter or an underscore.",
        )
        # `parameters` takes a subset of OpenAPI, and `parametersJsonSchema` any JSON Schema.
        for path, node in _nodes(function.get("parameters")):
            _require(
                _has_type(node),
                f"Unable to submit request because `{function['name']}` functionDeclaration "
                f"`parameters.{'.'.join(path[1::2])}` schema didn't specify the schema type field.",
            )
        schema = function.get("parametersJsonSchema") or function.get("parameters_json_schema")
        _require(
            schema is None or (schema.get("type") == "object" and _is_json_schema(schema)),
            f"{at}.parameters_json_schema: schema must be of type object.",
        )
    calls = 0
    for content in [*body["contents"], {"parts": [{}]}]:
        parts = content.get("parts")
        _require(parts, "* GenerateContentRequest.contents: contents.parts must not be empty.")
        _require(
            sum("functionResponse" in part for part in parts) == calls,
            "Please ensure that the number of function response parts is equal to the number of "
            "function call parts of the function call turn.",
        )
        calls = sum("functionCall" in part for part in parts)
