"""Times the router alone, on one core, before a worker that answers at once."""

from __future__ import annotations

import json
import os
import random
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack

from harness import Row, cpu_seconds, instant_router
from loadgen import words

STREAMS, CHUNKS = 80, 10_000
TURNS, TURN_TOKENS = 80, 1_000
END = b"\r\n0\r\n\r\n"


def router(settings: str = "") -> AbstractContextManager[tuple[int, int]]:
    return instant_router(f"taskset -c {max(os.sched_getaffinity(0))}", flags=settings)


def chat(messages: list[dict[str, str]], max_tokens: int) -> bytes:
    asked = {"messages": messages, "max_tokens": max_tokens, "stream": True}
    body = json.dumps(asked | {"stream_options": {"include_usage": True}}).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: baton\r\ncontent-type: application/json"
    return f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


def ask(connection: socket.socket, request: bytes) -> tuple[float, int]:
    """The milliseconds to the end of the reply, and the tokens of its prompt."""
    start, reply = time.perf_counter(), b""
    connection.sendall(request)
    while not reply.endswith(END):
        reply += connection.recv(1 << 16) or b"cut off" + END
    elapsed = 1e3 * (time.perf_counter() - start)
    return elapsed, int(reply.split(b'"prompt_tokens":')[1].split(b",")[0])


def later_turn(connection: socket.socket) -> tuple[float, float]:
    """The milliseconds for a conversation that is new, and for its next turns."""
    rng = random.Random()

    def turn() -> list[dict[str, str]]:
        said = [("assistant", TURN_TOKENS // 5), ("user", TURN_TOKENS * 4 // 5)]
        return [{"role": role, "content": words(rng, count)} for role, count in said]

    messages = [message for _ in range(TURNS) for message in turn()]
    first, tokens = ask(connection, chat(messages, 1))
    assert tokens >= TURNS * TURN_TOKENS, tokens
    later = []
    for _ in range(9):
        messages += turn()
        later.append(ask(connection, chat(messages, 1))[0])
    return first, statistics.median(later)


def chunks_per_second(port: int, pid: int) -> float:
    """For each second of the router's processor time."""
    request = chat([{"role": "user", "content": "word " * 99}], CHUNKS)
    before, chunks = cpu_seconds(pid), 0
    with ExitStack() as stack, selectors.DefaultSelector() as open_streams:
        for _ in range(STREAMS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
            connection.sendall(request)
            open_streams.register(connection, selectors.EVENT_READ, [connection, b""])
        while open_streams.get_map():
            for key, _ in open_streams.select():
                connection, tail = key.data
                data = connection.recv(1 << 20)
                chunks += (tail[-5:] + data).count(b'" word')
                key.data[1] = (tail + data[-9:])[-9:]
                if not data or key.data[1].endswith(END):
                    open_streams.unregister(connection)
    assert chunks >= STREAMS * (CHUNKS - 1), chunks
    return chunks / (cpu_seconds(pid) - before)


def rows() -> Iterator[Row]:
    with router() as (port, pid), socket.create_connection(("127.0.0.1", port), 60) as connection:
        small = chat([{"role": "user", "content": "Say hello."}], 1)
        took = statistics.median(ask(connection, small)[0] for _ in range(2000))
        yield Row("Router: a small request, whole", f"{took:.2f} ms")
        rate = statistics.median(chunks_per_second(port, pid) for _ in range(3))
        yield Row("Router: chunks on a core", f"{rate:,.0f}/s")
        first, later = later_turn(connection)
        name, beside = "Router: a later turn of 80,000 tokens, whole", f"the first: {first:.0f} ms"
        yield Row(name, f"{later:.1f} ms", beside)
