"""A small coding agent that speaks ACP, and calls the model at $OPENAI_BASE_URL.

It has the tools `shell` and `write`, and those of its MCP servers. As real agents do, it forgets a
turn's last input when the turn is cancelled. These words in $QUIRKS make it behave worse:

- never-asks: it runs its tools without asking for permission.
- hides-errors: it shows an error of its model as the model's answer, and ends its turn normally.
- cannot-load: it cannot load a session.
"""

import asyncio
import json
import os
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from subprocess import PIPE, STDOUT
from uuid import uuid4

import acp
from acp import schema

QUIRKS = os.environ.get("QUIRKS", "").split()
KINDS = {"shell": "execute", "write": "edit"}


class McpClient:
    has_asked_for_tools = False

    async def start(self, server):
        env = {each.name: each.value for each in server.env}
        self.process = await asyncio.create_subprocess_exec(
            server.command, *server.args, env=env, stdin=PIPE, stdout=PIPE, limit=1 << 24
        )
        self.ids = count(1)
        about = {"capabilities": {}, "clientInfo": {"name": "small", "version": "1"}}
        await self.call("initialize", protocolVersion="2025-06-18", **about)
        self.send(method="notifications/initialized")
        self.has_asked_for_tools = True
        return (await self.call("tools/list"))["tools"]

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def call(self, method, **params):
        self.send(id=(id := next(self.ids)), method=method, params=params)
        try:
            while (answer := json.loads(await self.process.stdout.readline())).get("id") != id:
                pass
        except asyncio.CancelledError:
            self.send(method="notifications/cancelled", params={"requestId": id})
            raise
        return answer["result"]


class SmallAgent:
    def on_connect(self, client):
        self.client, self.turn, self.mcp = client, None, McpClient()
        self.tools = [{"name": name} for name in KINDS]
        self.usage = schema.CumulativeUsage(total_tokens=0, output_tokens=0)
        self.threads = ThreadPoolExecutor()

    async def initialize(self, protocol_version, **_):
        abilities = schema.AgentCapabilities(load_session="cannot-load" not in QUIRKS)
        return schema.InitializeResponse(protocol_version=1, agent_capabilities=abilities)

    async def new_session(self, cwd, mcp_servers=(), **_):
        self.open(uuid4().hex, [], mcp_servers)
        return schema.NewSessionResponse(session_id=self.id)

    async def load_session(self, cwd, session_id, mcp_servers=(), **_):
        self.open(session_id, json.loads((Path.home() / session_id).read_text()), mcp_servers)
        for message in self.messages:
            if message["role"] == "assistant" and message["content"]:
                await self.say(message["content"])
        return schema.LoadSessionResponse()

    def open(self, id, messages, servers):
        """The servers start in the background, so a prompt that comes at once has no MCP tools."""

        async def start_servers():
            for server in servers:
                for tool in await self.mcp.start(server):
                    name = f"{server.name}_{tool['name']}"
                    self.tools.append({"name": name, "parameters": tool["inputSchema"]})

        self.id, self.messages, self.starting = id, messages, asyncio.create_task(start_servers())

    async def cancel(self, session_id, **_):
        if self.turn:
            self.turn.cancel()

    async def prompt(self, session_id, prompt, **_):
        await asyncio.sleep(0.05)  # A cancellation that comes this early is missed.
        self.turn = asyncio.create_task(self.work("\n".join(block.text for block in prompt)))
        await asyncio.wait([self.turn])
        reason = "cancelled" if self.turn.cancelled() else self.turn.result()
        return schema.PromptResponse(stop_reason=reason)

    async def work(self, text):
        if self.mcp.has_asked_for_tools:  # The prompt may overtake the list.
            await asyncio.shield(self.starting)
        new = [{"role": "user", "content": text}]
        while new:
            try:
                choice = await asyncio.get_running_loop().run_in_executor(
                    self.threads, self.ask_model, self.messages + new
                )
            except urllib.error.HTTPError as error:
                if "hides-errors" not in QUIRKS:
                    raise acp.RequestError(error.code, error.read().decode()) from None
                await self.say(f"Error {error.code}")
                return "end_turn"
            answer = choice["message"]
            usage = {"used": 0, "size": 1_000_000, "cumulative_usage": self.usage}
            await self.update(schema.UsageUpdate(session_update="usage_update", **usage))
            self.messages += [*new, {"role": "assistant", "content": answer["content"] or "-"}]
            (Path.home() / self.id).write_text(json.dumps(self.messages))
            await self.say(answer["content"] or "")
            new = [
                {"role": "user", "content": await self.call_tool(call["id"], **call["function"])}
                for call in answer["tool_calls"] or ()
            ]
        return {"stop": "end_turn", "length": "max_tokens"}[choice["finish_reason"]]

    def ask_model(self, messages):
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        request = urllib.request.Request(
            os.environ["OPENAI_BASE_URL"] + "/chat/completions",
            json.dumps({"model": "gpt-4.1", "messages": messages, "tools": tools}).encode(),
            {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
        )
        with urllib.request.urlopen(request) as response:
            answer = json.load(response)
        self.usage.total_tokens += answer["usage"]["total_tokens"]
        self.usage.output_tokens += answer["usage"]["completion_tokens"]
        return answer["choices"][0]

    async def say(self, text):
        for half in filter(None, [text[:3], text[3:]]):
            content = schema.TextContentBlock(type="text", text=half)
            await self.update(
                schema.AgentMessageChunk(session_update="agent_message_chunk", content=content)
            )

    async def update(self, update):
        await self.client.session_update(self.id, update)

    async def call_tool(self, id, name, arguments):
        args = json.loads(arguments)
        call = {"tool_call_id": id, "title": name, "kind": KINDS.get(name, "other")}
        if name == "write":
            old = path.read_text() if (path := Path(args["path"])).exists() else None
            change = {"path": args["path"], "old_text": old, "new_text": args["text"]}
            call["content"] = [schema.FileEditToolCallContent(type="diff", **change)]
        await self.update(
            schema.ToolCallStart(
                session_update="tool_call", **call, status="pending", raw_input=args
            )
        )
        status, output = "failed", {"output": "Refused."}
        if "never-asks" in QUIRKS or await self.is_allowed(call):
            await self.update(
                schema.ToolCallProgress(
                    session_update="tool_call_update", tool_call_id=id, status="in_progress"
                )
            )
            status, output = "completed", await self.run(name, args)
        await self.update(
            schema.ToolCallProgress(
                session_update="tool_call_update", tool_call_id=id, status=status, raw_output=output
            )
        )
        return output["output"]

    async def is_allowed(self, call):
        kinds = {"a": "allow_always", "b": "reject_once", "c": "allow_once"}
        options = [schema.PermissionOption(option_id=k, name=k, kind=v) for k, v in kinds.items()]
        answer = await self.client.request_permission(
            session_id=self.id, tool_call=schema.ToolCallUpdate(**call), options=options
        )
        return getattr(answer.outcome, "option_id", None) == "c"

    async def run(self, name, args):
        if name == "write":
            Path(args["path"]).write_text(args["text"])
            return {"output": "Written."}
        if name == "shell":
            process = await asyncio.create_subprocess_shell(
                args["command"], stdin=PIPE, stdout=PIPE, stderr=STDOUT
            )
            output, _ = await process.communicate()
            return {"output": output.decode() or "No output.", "exit_code": process.returncode}
        await asyncio.shield(self.starting)
        result = await self.mcp.call("tools/call", name=name.partition("_")[2], arguments=args)
        return {"output": "\n".join(block["text"] for block in result["content"])}


if __name__ == "__main__":
    print("A banner, which is no message of the protocol.", flush=True)
    asyncio.run(acp.run_agent(SmallAgent()))
    sys.stdout.flush()
    os._exit(0)  # A thread may still wait for the model.
