"""The OpenRPC document, made from the method table."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

from msgspec import Raw
from msgspec.json import decode, encode, schema
from msgspec.structs import FieldInfo, fields

from ..node.connection import Call, Plan
from ..rpc.params import Params
from ..rpc.table import METHODS, Access, Method, Transport, method

_TRANSPORTS = {Transport.HTTP: "http", Transport.SOCKET: "websocket"}


@method("rpc.discover", Access.WATCH)
def discover(call: Call, params: Params) -> Plan:
    """Describes every method, as an OpenRPC document."""
    return Plan(call.caller.step(()), lambda _: _document())


@cache
def _document() -> Raw:
    info = {"title": "Sandbank relay", "version": version("sandbank")}
    methods = [_describe(METHODS[name]) for name in sorted(METHODS)]
    return Raw(encode({"openrpc": "1.3.2", "info": info, "methods": methods}))


def _describe(method: Method) -> dict[str, object]:
    params = sorted(fields(method.params.type), key=lambda field: not field.required)
    return {
        "name": method.name,
        "description": inspect.getdoc(method.handler),
        "paramStructure": "by-name",
        "params": [
            {"name": field.encode_name, "required": field.required, "schema": _schema(field)}
            for field in params
        ],
        "result": {"name": "result", "schema": {"type": "object"}},
        "x-callers": method.access.value,
        "x-transports": [name for one, name in _TRANSPORTS.items() if one in method.transport],
    }


def _schema(field: FieldInfo) -> dict[str, Any]:
    generated = schema(field.type)
    described: dict[str, Any] = _inline(generated, generated.pop("$defs", {}))
    if not field.required:
        default = field.default_factory() if callable(field.default_factory) else field.default
        described["default"] = decode(encode(default))
    return described


def _inline(node: Any, definitions: dict[str, Any]) -> Any:
    """Replaces references, which would not resolve inside the OpenRPC document."""
    if isinstance(node, list):
        return [_inline(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    return {key: _inline(value, definitions) for key, value in node.items()}
