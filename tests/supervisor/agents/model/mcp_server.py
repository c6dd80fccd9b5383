"""An MCP server on its standard streams, which needs only the standard library."""

import json
import os
import sys
import time

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
UNTYPED = {"type": "object", "properties": {"q": {}}, "required": ["q"]}
EITHER = {"type": "object", "anyOf": [{"properties": {"ids": {"type": "array"}}}]}
SCHEMAS = {"where": UNTYPED, "files.list": EITHER}
NAMES = ["where", "files.list", "picture", "refuse", "crash", "hang"]


def call(name):
    if name == "crash":
        sys.exit("out of otters")
    if name == "hang":
        open("hanging", "w").close()
        time.sleep(600)
    if name == "picture":
        return {"content": [{"type": "image", "mimeType": "image/png", "data": PIXEL}]}
    facts = {"folder": os.getcwd(), "colour": os.environ.get("COLOUR")}
    text = "not today" if name == "refuse" else json.dumps(facts)
    return {"content": [{"type": "text", "text": text}], "isError": name == "refuse"}


def answer(method, params):
    if method == "initialize":
        about = {"name": "docs", "version": "1"}
        offer = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        return {"result": {**offer, "serverInfo": about, "instructions": "Ask where first."}}
    if method == "tools/list":
        tools = [{"name": n, "inputSchema": SCHEMAS.get(n, {"type": "object"})} for n in NAMES]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        return {"result": call(params["name"])}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    print("A banner, which is no JSON.", flush=True)
    with open("starts", "a") as starts:
        starts.write("x")
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
