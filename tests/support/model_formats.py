"""The wire formats of the scripted model.

Each class reads a request, writes an answer whole or as a stream of events, and words an error.
`ENDING` is how many of a stream's last events only say that the answer is complete.
"""

import json
import re
from typing import NamedTuple

from . import model_rules

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


class Tokens(NamedTuple):
    """What an answer is billed for. `cached` is a part of `input`."""

    input: int = INPUT_TOKENS
    output: int = OUTPUT_TOKENS
    cached: int = 0


class CutOff(str):
    """A text that ends because the output tokens have run out. It may stand beside calls."""


class Refusal(str):
    """A text with which the provider's filter stops the answer. It may stand beside calls."""


def _ending(parts, *, cut_off, refused, called, done):
    """The provider's word for why this answer ended."""
    for kind, word in (CutOff, cut_off), (Refusal, refused):
        if any(isinstance(part, kind) for part in parts):
            return word
    return done if all(isinstance(part, str) for part in parts) else called


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def _text(content):
    if isinstance(content, list):
        return "\n".join(block.get("text", "") for block in content)
    return content or ""


def _json(args):
    return args if isinstance(args, str) else json.dumps(args)


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _typed(kind, **fields):
    return kind, {"type": kind, **fields}


def _split(items, tools):
    system = [text for role, text in items if role in ("system", "developer")]
    rest = [item for item in items if item[0] not in ("system", "developer")]
    return "\n".join(system), tools, rest


class Messages:
    check = staticmethod(model_rules.check_messages)
    ENDING = 2

    @staticmethod
    def too_long(tokens, window):
        return f"prompt is too long: {tokens} tokens > {window} maximum"

    @staticmethod
    def error(status, message, **_):
        kinds = {
            400: "invalid_request_error",
            401: "authentication_error",
            404: "not_found_error",
            429: "rate_limit_error",
            529: "overloaded_error",
        }
        kind = kinds.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @staticmethod
    def error_event(error):
        return "error", error

    @staticmethod
    def read(body):
        items = [("system", _text(body.get("system")))]
        for message in body["messages"]:
            content = message["content"]
            for block in [{"text": content}] if isinstance(content, str) else content:
                if block.get("type") == "tool_result":
                    items.append(("tool", _text(block.get("content"))))
                elif "text" in block:
                    items.append((message["role"], block["text"]))
        return _split(items, [tool["name"] for tool in body.get("tools", ())])

    @staticmethod
    def answer(id, model, parts, tokens):
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "tool_use", "id": part.id, "name": part.tool, "input": part.args}
            for part in parts
        ]
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": _ending(
                parts, cut_off="max_tokens", refused="refusal", called="tool_use", done="end_turn"
            ),
            "stop_sequence": None,
            "usage": {
                "input_tokens": tokens.input - tokens.cached,
                "cache_read_input_tokens": tokens.cached,
                "output_tokens": tokens.output,
            },
        }

    @staticmethod
    def stream(answer):
        yield _typed("message_start", message={**answer, "content": [], "stop_reason": None})
        for index, block in enumerate(answer["content"]):
            if block["type"] == "text":
                empty, kind, key, text = {"text": ""}, "text_delta", "text", block["text"]
            else:
                empty, kind, key = {"input": {}}, "input_json_delta", "partial_json"
                text = _json(block["input"])
            yield _typed("content_block_start", index=index, content_block=block | empty)
            for half in _halves(text):
                yield _typed("content_block_delta", index=index, delta={"type": kind, key: half})
            yield _typed("content_block_stop", index=index)
        end = {"stop_reason": answer["stop_reason"], "stop_sequence": None}
        usage = {"output_tokens": answer["usage"]["output_tokens"]}
        yield _typed("message_delta", delta=end, usage=usage)
        yield _typed("message_stop")


class _OpenAI:
    @staticmethod
    def error(status, message, code=None, param=None):
        kind = "invalid_request_error" if 400 <= status < 500 else "server_error"
        if status == 429:
            kind, code = "requests", "rate_limit_exceeded"
        return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Responses(_OpenAI):
    check = staticmethod(model_rules.check_responses)
    ENDING = 1

    @staticmethod
    def too_long(tokens, window):
        return (
            "Your input exceeds the context window of this model. "
            "Please adjust your input and try again."
        )

    @staticmethod
    def error_event(error):
        return _typed("error", **error)

    @staticmethod
    def read(body):
        items = [("system", _text(body.get("instructions")))]
        given, tools = body["input"], list(body.get("tools") or ())
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            if item.get("type") in ("function_call_output", "custom_tool_call_output"):
                items.append(("tool", _text(item["output"])))
            elif item.get("type") == "additional_tools":  # As Codex offers them to newer models.
                tools += item["tools"]
            elif "role" in item:
                items.append((item["role"], _text(item["content"])))
        return _split(items, [tool.get("name", tool["type"]) for tool in tools])

    @staticmethod
    def answer(id, model, parts, tokens):
        def item(part):
            if isinstance(part, str):
                content = [{"type": "output_text", "text": part, "annotations": []}]
                return {"type": "message", "role": "assistant", "content": content}
            call = {"call_id": part.id, "name": part.tool, "arguments": _json(part.args)}
            if part.tool == "exec":  # The tool through which Codex's newer models call all others.
                return {"type": "custom_tool_call", "call_id": part.id, "name": "exec", **part.args}
            if "." in part.tool:  # A tool of a namespace, as Codex offers those of an MCP server.
                call["namespace"], call["name"] = part.tool.split(".")
            return {"type": "function_call", **call}

        reason = _ending(
            parts, cut_off="max_output_tokens", refused="content_filter", called=None, done=None
        )
        return {
            "id": id,
            "object": "response",
            "created_at": 1_700_000_000,
            "model": model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": [
                {"id": f"{id}_{n}", "status": "completed", **item(part)}
                for n, part in enumerate(parts)
            ],
            "usage": {
                "input_tokens": tokens.input,
                "output_tokens": tokens.output,
                "total_tokens": tokens.input + tokens.output,
                "input_tokens_details": {"cached_tokens": tokens.cached},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    @staticmethod
    def stream(answer):
        begun = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        yield _typed("response.created", response=answer | begun)
        for index, item in enumerate(answer["output"]):
            if item["type"] == "message":
                empty, kind, text = {"content": []}, "output_text", item["content"][0]["text"]
            elif item["type"] == "custom_tool_call":
                empty, kind, text = {"input": ""}, "custom_tool_call_input", item["input"]
            else:
                empty, kind, text = {"arguments": ""}, "function_call_arguments", item["arguments"]
            yield _typed("response.output_item.added", output_index=index, item=item | empty)
            place = {"item_id": item["id"], "output_index": index, "content_index": 0}
            for half in _halves(text):
                yield _typed(f"response.{kind}.delta", delta=half, **place)
            yield _typed("response.output_item.done", output_index=index, item=item)
        yield _typed(f"response.{answer['status']}", response=answer)


class Chat(_OpenAI):
    check = staticmethod(model_rules.check_chat)
    ENDING = 3

    @staticmethod
    def too_long(tokens, window):
        return (
            f"Input tokens exceed the configured limit of {window} tokens. Your messages resulted "
            f"in {tokens} tokens. Please reduce the length of the messages."
        )

    @staticmethod
    def error_event(error):
        return None, error

    @staticmethod
    def read(body):
        items = [(message["role"], _text(message.get("content"))) for message in body["messages"]]
        return _split(items, [tool["function"]["name"] for tool in body.get("tools", ())])

    @staticmethod
    def answer(id, model, parts, tokens):
        calls = [
            {
                "id": p.id,
                "type": "function",
                "function": {"name": p.tool, "arguments": _json(p.args)},
            }
            for p in parts
            if not isinstance(p, str)
        ]
        text = "".join(part for part in parts if isinstance(part, str))
        message = {"role": "assistant", "content": text or None, "tool_calls": calls or None}
        finish = _ending(
            parts, cut_off="length", refused="content_filter", called="tool_calls", done="stop"
        )
        return {
            "id": id,
            "object": "chat.completion",
            "created": 1_700_000_000,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": tokens.input,
                "prompt_tokens_details": {"cached_tokens": tokens.cached},
                "completion_tokens": tokens.output,
                "total_tokens": tokens.input + tokens.output,
            },
        }

    @staticmethod
    def stream(answer):
        [choice] = answer["choices"]
        chunk = {**answer, "object": "chat.completion.chunk", "usage": None}
        deltas = [{"content": half} for half in _halves(choice["message"]["content"] or "") if half]
        for index, call in enumerate(choice["message"]["tool_calls"] or ()):
            deltas.append({"tool_calls": [{"index": index, **call}]})
        for delta in deltas:
            yield None, {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        end = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
        yield None, {**chunk, "choices": [end]}
        yield None, {**chunk, "choices": [], "usage": answer["usage"]}
        yield None, "[DONE]"


class Gemini:
    check = staticmethod(model_rules.check_gemini)
    ENDING = 1

    @staticmethod
    def too_long(tokens, window):
        return (
            f"The input token count ({tokens}) exceeds the maximum number of tokens allowed "
            f"({window})."
        )

    @staticmethod
    def error(status, message, **_):
        names = {
            400: "INVALID_ARGUMENT",
            401: "UNAUTHENTICATED",
            404: "NOT_FOUND",
            429: "RESOURCE_EXHAUSTED",
            503: "UNAVAILABLE",
        }
        name = names.get(status, "INTERNAL")
        return {"error": {"code": status, "message": message, "status": name}}

    @staticmethod
    def error_event(error):
        return None, error

    @staticmethod
    def read(body):
        items = [("system", _text(body.get("systemInstruction", {}).get("parts")))]
        for content in body["contents"]:
            role = "assistant" if content.get("role") == "model" else "user"
            for part in content["parts"]:
                if "functionResponse" in part:
                    items.append(("tool", _json(part["functionResponse"]["response"])))
                elif "text" in part:
                    items.append((role, part["text"]))
        return _split(items, [each["name"] for each in model_rules.function_declarations(body)])

    @staticmethod
    def answer(id, model, parts, tokens):
        content = [
            {"text": part}
            if isinstance(part, str)
            else {"functionCall": {"id": part.id, "name": part.tool, "args": part.args}}
            for part in parts
        ]
        reason = _ending(parts, cut_off="MAX_TOKENS", refused="SAFETY", called="STOP", done="STOP")
        candidate = {"content": {"role": "model", "parts": content}, "finishReason": reason}
        return {
            "responseId": id,
            "modelVersion": model,
            "candidates": [{**candidate, "index": 0}],
            "usageMetadata": {
                "promptTokenCount": tokens.input,
                "cachedContentTokenCount": tokens.cached,
                "candidatesTokenCount": tokens.output,
                "totalTokenCount": tokens.input + tokens.output,
            },
        }

    @staticmethod
    def stream(answer):
        [candidate] = answer["candidates"]
        chunk = {key: answer[key] for key in ("responseId", "modelVersion")}

        def holding(part, **more):
            return [{"content": {"role": "model", "parts": [part]}, "index": 0, **more}]

        for part in candidate["content"]["parts"]:
            pieces = [{"text": h} for h in _halves(part["text"]) if h] if "text" in part else [part]
            for piece in pieces:
                yield None, {**chunk, "candidates": holding(piece)}
        end = holding({"text": ""}, finishReason=candidate["finishReason"])
        yield None, {**answer, "candidates": end}


_BY_PATH = {"/v1/messages": Messages, "/v1/responses": Responses, "/v1/chat/completions": Chat}


def route(path, body):
    """A request's format, or None; the model that it names; and whether it asks for a stream."""
    path = path.partition("?")[0]
    if found := re.fullmatch(r"/v1beta/models/(.+):(streamG|g)enerateContent", path):
        return Gemini, found[1], found[2] == "streamG"
    return _BY_PATH.get(path), body.get("model"), bool(body.get("stream"))
