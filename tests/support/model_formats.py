"""The wire formats of the scripted model. Each answer counts the same tokens."""

import json

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10


class CutOff(str):
    """A text that ends because the output tokens have run out."""


def _cut_off(parts):
    return any(isinstance(part, CutOff) for part in parts)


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
    def answer(id, model, parts):
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "tool_use", "id": part.id, "name": part.tool, "input": part.args}
            for part in parts
        ]
        calls = any(block["type"] == "tool_use" for block in content)
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": "tool_use" if calls else "max_tokens" if _cut_off(parts) else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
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
        yield _typed("message_delta", delta=end, usage={"output_tokens": OUTPUT_TOKENS})
        yield _typed("message_stop")


class Responses:
    @staticmethod
    def read(body):
        items = [("system", _text(body.get("instructions")))]
        for item in body["input"]:
            if item.get("type") == "function_call_output":
                items.append(("tool", _text(item["output"])))
            elif "role" in item:
                items.append((item["role"], _text(item["content"])))
        return _split(items, [tool["name"] for tool in body.get("tools", ())])

    @staticmethod
    def answer(id, model, parts):
        def item(part):
            if isinstance(part, str):
                content = [{"type": "output_text", "text": part, "annotations": []}]
                return {"type": "message", "role": "assistant", "content": content}
            call = {"call_id": part.id, "name": part.tool, "arguments": _json(part.args)}
            return {"type": "function_call", **call}

        return {
            "id": id,
            "object": "response",
            "created_at": 1_700_000_000,
            "model": model,
            "status": "incomplete" if _cut_off(parts) else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if _cut_off(parts) else None,
            "output": [
                {"id": f"{id}_{n}", "status": "completed", **item(part)}
                for n, part in enumerate(parts)
            ],
            "usage": {
                "input_tokens": INPUT_TOKENS,
                "output_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    @staticmethod
    def stream(answer):
        begun = {**answer, "status": "in_progress", "output": [], "usage": None}
        yield _typed("response.created", response=begun)
        for index, item in enumerate(answer["output"]):
            if item["type"] == "message":
                empty, kind, text = {"content": []}, "output_text", item["content"][0]["text"]
            else:
                empty, kind, text = {"arguments": ""}, "function_call_arguments", item["arguments"]
            yield _typed("response.output_item.added", output_index=index, item=item | empty)
            place = {"item_id": item["id"], "output_index": index, "content_index": 0}
            for half in _halves(text):
                yield _typed(f"response.{kind}.delta", delta=half, **place)
            yield _typed("response.output_item.done", output_index=index, item=item)
        yield _typed("response.completed", response=answer)


class Chat:
    @staticmethod
    def read(body):
        items = [(message["role"], _text(message.get("content"))) for message in body["messages"]]
        return _split(items, [tool["function"]["name"] for tool in body.get("tools", ())])

    @staticmethod
    def answer(id, model, parts):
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
        finish = "tool_calls" if calls else "length" if _cut_off(parts) else "stop"
        return {
            "id": id,
            "object": "chat.completion",
            "created": 1_700_000_000,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": {
                "prompt_tokens": INPUT_TOKENS,
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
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
        yield None, {**chunk, "choices": [end], "usage": answer["usage"]}
        yield None, "[DONE]"


BY_PATH = {"/v1/messages": Messages, "/v1/responses": Responses, "/v1/chat/completions": Chat}
