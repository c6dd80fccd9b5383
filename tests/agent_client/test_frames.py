"""The client's WebSocket framing, against the server of `websockets`."""

import random

import pytest
from websockets.frames import Opcode
from websockets.server import ServerProtocol

from sandbank_agent.transport.websocket import CLOSE, MAX_HEAD, PING, TEXT, Parser, frame

SIZES = [0, 1, 5, 125, 126, 127, 65_535, 65_536, 200_001]


def answer_to(parser, server):
    server.receive_data(parser.request("/rpc", {"Host": b"relay"}))
    server.send_response(server.accept(*server.events_received()))
    return b"".join(server.data_to_send())


@pytest.fixture
def server():
    return ServerProtocol(max_size=None)


@pytest.mark.parametrize("size", SIZES)
def test_a_server_reads_a_frame_of_any_size(server, size):
    answer_to(Parser(), server)
    data = random.Random(size).randbytes(size)
    server.receive_data(frame(TEXT, data))
    assert [(f.opcode, f.data, f.fin) for f in server.events_received()] == [
        (Opcode.TEXT, data, True)
    ]


@pytest.mark.parametrize("step", [1, 7, 10**6])
def test_what_a_server_sends_is_read_however_it_is_cut(server, step):
    parser = Parser()
    stream = answer_to(parser, server)
    for size in SIZES[:-1]:
        server.send_text(b"x" * size)
    server.send_text(b"", fin=False)
    server.send_continuation(b"in ", fin=False)
    server.send_ping(b"?")
    server.send_continuation(b"parts", fin=True)
    server.send_close(1012)
    stream += b"".join(server.data_to_send())
    read = [it for at in range(0, len(stream), step) for it in parser.feed(stream[at : at + step])]
    assert read[:-3] == [(TEXT, b"x" * size) for size in SIZES[:-1]]
    assert read[-3:] == [(PING, b"?"), (TEXT, b"in parts"), (CLOSE, (1012).to_bytes(2))]


@pytest.mark.parametrize(
    "stream",
    [frame(TEXT, b"masked"), b"\xc1\x00", b"\x83\x00", b"\x80\x00", b"\x01\x00\x81\x00"],
    ids=["masked", "compressed", "reserved", "never begun", "never ended"],
)
def test_a_broken_frame_ends_the_connection(server, stream):
    parser = Parser()
    with pytest.raises(ConnectionError, match=r"frame|fragment"):
        parser.feed(answer_to(parser, server) + stream)


def test_only_the_answer_to_its_own_upgrade_counts(server):
    for answer, complaint in [
        (answer_to(Parser(), server), "not by a WebSocket server"),
        (b"HTTP/1.1 403 Forbidden\r\n\r\n", "status 403"),
        (b"\xff" * MAX_HEAD, "status unknown"),
    ]:
        with pytest.raises(ConnectionError, match=complaint):
            Parser().feed(answer)
