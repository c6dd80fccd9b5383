"""One trace across agents, with the real OpenTelemetry SDK."""

import asyncio
import json
import subprocess
import sys

from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider

from support.relay import clean_environment

PARENT = "00-" + "a1" * 16 + "-" + "b2" * 8 + "-01"
ROOT = {"traceparent": PARENT, "tracestate": "vendor=1"}
tracer = TracerProvider().get_tracer("test")


def python(sandbank, *words, **env):
    env = clean_environment(**sandbank.env("worker"), **env)
    return subprocess.check_output([sys.executable, *words], env=env)


def assert_continues(message, sender):
    context = tracer.start_span("handle", propagate.extract(message.trace)).parent
    assert context.is_remote and context.span_id == sender.get_span_context().span_id
    assert (context.trace_id, context.trace_state["vendor"]) == (int("a1" * 16, 16), "1")


def test_the_blocking_client_carries_the_current_span(sandbank, lead, monkeypatch):
    lead.send("worker", "outside")
    monkeypatch.setenv("TRACEPARENT", PARENT.replace("a1", "c3"))
    with tracer.start_as_current_span("lead", propagate.extract(ROOT)) as span:
        lead.send("worker", "one")
        lead.broadcast("all")
    outside, one, everyone = sandbank.client("worker").recv()
    assert outside.trace == {}
    assert_continues(one, span)
    assert_continues(everyone, span)


async def test_concurrent_questions_each_carry_their_own_span(sandbank, transport):
    sandbank.register("lead", "worker")
    spans = {}
    async with sandbank.connect("lead", transport=transport) as lead:

        async def ask(name):
            with tracer.start_as_current_span(name, propagate.extract(ROOT)) as spans[name]:
                await lead.ask("worker", name)

        asking = asyncio.gather(ask("a"), ask("b"))
        async with sandbank.connect("worker", transport=transport) as worker:
            for _ in range(2):
                [message] = await worker.recv(wait=20, limit=1)
                assert_continues(message, spans[message.type])
                await message.reply()
        await asking


def test_the_command_carries_the_variables_and_shrugs_off_bad_ones(sandbank, lead):
    send = ["-m", "sandbank_agent", "send", "worker", "t"]
    python(sandbank, *send, TRACEPARENT=PARENT + "\r\n", TRACESTATE="vendor=1")
    python(sandbank, *send, TRACEPARENT="\udcff", TRACESTATE="vendor=1")
    good, bad = json.loads(python(sandbank, "-m", "sandbank_agent", "recv"))
    assert ROOT.items() < good.items() and not ROOT.keys() & bad.keys()


def test_opentelemetry_is_not_imported_for_those_who_do_not_use_it(sandbank, lead):
    source = (
        "import sys, sandbank_agent\n"
        "with sandbank_agent.Client() as agent: agent.send('lead', 't')\n"
        "print('opentelemetry' in sys.modules)"
    )
    assert python(sandbank, "-c", source) == b"False\n"
