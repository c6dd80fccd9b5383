"""WebSocket frames mean the same, however they are split and wherever a read ends."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from sandbank_relay.web.framing import Splitter, text_frame
from support.wire import OK, request

SIZES = [0, 1, 125, 126, 127, 65_535, 65_536]
texts = st.sampled_from(SIZES).map(lambda size: (b"abcde" * 20_000)[:size])
messages = st.one_of(
    texts.map(lambda text: [Frame(Opcode.TEXT, text)]),
    texts.map(lambda text: [Frame(Opcode.BINARY, text)]),
    st.just([Frame(Opcode.PING, b"\x81")]),
    texts.map(
        lambda text: [
            Frame(Opcode.TEXT, text, fin=False),
            Frame(Opcode.PING, b""),
            Frame(Opcode.CONT, text),
        ]
    ),
)


@pytest.mark.parametrize("size", SIZES)
def test_a_text_is_framed_as_websockets_frames_it(size):
    assert text_frame(b"x" * size) == Frame(Opcode.TEXT, b"x" * size).serialize(mask=False)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(messages, max_size=6), st.lists(st.sampled_from([1, 2, 3, 5, 131, 70_000])))
@example([[Frame(Opcode.TEXT, b"x" * 65_536)]] * 2, [1] * 20)
def test_each_frame_is_handed_on_once_and_in_order(sent, reads):
    frames = [frame for message in sent for frame in message]
    wire = [frame.serialize(mask=True) for frame in frames]
    others, texts = bytearray(), []
    splitter = Splitter(lambda text: texts.append((len(others), text)), others.extend, 65_535)
    stream = b"".join(wire)
    for size in [*reads, len(stream)]:
        splitter.feed(stream[:size])
        stream = stream[size:]
    at = 0
    for frame, data in zip(frames, wire, strict=True):
        if others.startswith(data, at):
            at += len(data)
        else:
            assert (frame.opcode, frame.fin) == (Opcode.TEXT, True) and len(frame.data) <= 65_535
            assert texts.pop(0) == (at, frame.data)
    assert (at, texts) == (len(others), [])


def masked(opcode, data, **options):
    return Frame(opcode, data, **options).serialize(mask=True)


def test_a_call_may_come_in_fragments_or_as_binary(team):
    first, second = (json.dumps(request("session.ping", id)).encode() for id in "ab")
    with team.ann.socket() as ann:
        ann.websocket.socket.sendall(
            masked(Opcode.TEXT, first[:9], fin=False)
            + masked(Opcode.PING, b"")
            + masked(Opcode.CONT, first[9:])
            + masked(Opcode.BINARY, second)
        )
        assert ann.finish("a") == ann.finish("b") == OK


@pytest.mark.parametrize(
    "fault",
    [
        Frame(Opcode.TEXT, b"{}").serialize(mask=False),
        masked(Opcode.TEXT, b"", fin=False),
        masked(Opcode.CONT, b"{}"),
    ],
    ids=["unmasked", "unfinished", "never begun"],
)
def test_nothing_counts_after_a_faulty_frame(team, fault):
    call = json.dumps(request("context.set", key="k")).encode()
    with team.ann.socket() as ann:
        ann.websocket.socket.sendall(fault + masked(Opcode.TEXT, call))
        assert ann.close_code() == 1002
    assert team.ann("context.keys") == {"keys": []}
