"""`make bench-limits`: what the costliest bodies cost a router that has 2 GB of address space.

Each shape is sent at the size of a long agent turn, at ten times that, and four times at once at
the largest size that its limits allow. All the while, another client sends small requests.
"""

from __future__ import annotations

import json
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from harness import HERE, instant_router, megabytes

CAP_BYTES = 2_000_000_000
USUAL_BYTES, LARGEST_BYTES = 400_000, 33_000_000
# A body may have 500,000 values.
MOST_VALUES = 490_000
AT_ONCE = 4
LONGEST_DELAY_SECONDS = 1.0
# Ten times the size may cost this many times as much. Less than the floors counts as the floors.
LINEAR, FLOOR_SECONDS, FLOOR_MEGABYTES = 10 * 1.5, 0.02, 4.0
CHAT = "/v1/chat/completions"
GLM = "glm5-tiny-bf16"

Body = dict[str, object]


class Shape(NamedTuple):
    name: str
    # Makes a body of about that many bytes.
    make: Callable[[int], Body]
    path: str = CHAT
    largest: int = LARGEST_BYTES
    model: str = "dsv4-tiny-agent"


class Cost(NamedTuple):
    statuses: list[int]
    seconds: float
    megabytes: float
    delay_seconds: float


def said(text: str, **more: object) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1, **more}


def filled(unit: str, size: int) -> str:
    return unit * (size // len(json.dumps(unit)[1:-1]))


def turns(size: int) -> Body:
    pair = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
    return said("") | {"messages": pair * (size // 82)}


def tool_loops(size: int) -> Body:
    calls = [{"id": f"c{n}", "function": {"name": "f", "arguments": "{}"}} for n in range(1000)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": ""} for call in calls]
    loop = [{"role": "assistant", "tool_calls": calls}, *results[::-1]]
    return said("") | {"messages": [{"role": "user", "content": "a"}, *loop * (size // 120_000)]}


def strict_tools(size: int) -> Body:
    """Each has 800 references to 127 references to one large enum."""
    schema = {
        "properties": {f"p{n}": {"$ref": "#/$defs/many"} for n in range(800)},
        "$defs": {
            "many": {"anyOf": [{"$ref": "#/$defs/large"}] * 127},
            "large": {"enum": list(range(4000))},
        },
    }
    names = (f"f{n}" for n in range(size // 56_000))
    tools = [{"function": {"name": name, "strict": True, "parameters": schema}} for name in names]
    return said("a", tools=tools)


def logprobs(size: int) -> Body:
    """It is the reply that has the size."""
    return said("a", n=64, max_tokens=size // 96_000, logprobs=True, top_logprobs=20)


def response(size: int) -> Body:
    return {"input": filled("word ", size), "truncation": "auto", "max_output_tokens": 16}


SHAPES = [
    Shape("words", lambda size: said(filled("some plain words ", size))),
    Shape("a token for each byte", lambda size: said(filled("1,2,", size))),
    Shape("one word", lambda size: said(filled("a", size))),
    Shape("only spaces", lambda size: said(filled(" ", size))),
    Shape("special tokens", lambda size: said(filled("<｜User｜>", size))),
    Shape("words, in a Jinja template", lambda size: said(filled("word ", size)), model=GLM),
    Shape("short turns", turns, largest=4_090_000),
    Shape("short turns, in a Jinja template", turns, largest=4_090_000, model=GLM),
    Shape("1,000 calls in each turn", tool_loops, largest=5_400_000),
    Shape("1,000 calls, in a Jinja template", tool_loops, largest=5_400_000, model=GLM),
    Shape("strict tools of references", strict_tools, largest=4_400_000),
    Shape("ignored nesting", lambda size: said("a", other=[[[[0]]]] * (size // 9))),
    Shape(
        "ignored objects",
        lambda size: said("a", other=[{"a": "b" * 110}] * (size // 122)),
        largest=MOST_VALUES * 61,
    ),
    Shape("a whole reply with logprobs", logprobs, largest=190_000_000),
    Shape(
        "128 prompts",
        lambda size: {"prompt": [filled("1,2,", size // 128)] * 128, "max_tokens": 1},
        "/v1/completions",
    ),
    Shape(
        "token ids", lambda size: {"prompt": [9] * (size // 3), "max_tokens": 1}, "/v1/completions"
    ),
    Shape("a stored response", response, "/v1/responses"),
    Shape("counting", lambda size: said(filled("1,2,", size)), "/v1/messages/count_tokens"),
    Shape("tokenizing", lambda size: {"prompt": filled("1,2,", size)}, "/tokenize"),
    Shape("detokenizing", lambda size: {"tokens": [9] * (size // 3)}, "/detokenize"),
]


@contextmanager
def capped_router(model: str) -> Iterator[tuple[str, int]]:
    """Gives its URL and its process."""
    shared = ["--model", str(HERE.parent / "tests/fixtures/models" / model)]
    with instant_router(f"prlimit --as={CAP_BYTES}", shared) as (port, pid):
        yield f"http://127.0.0.1:{port}", pid


def post(url: str, body: bytes) -> tuple[int, float]:
    """The status and the seconds."""
    start = time.monotonic()
    try:
        with urllib.request.urlopen(url, body, 120) as reply:
            while reply.read(1 << 20):
                pass
            status = reply.status
    except urllib.error.HTTPError as refusal:
        status = refusal.code
    return status, time.monotonic() - start


def measure(shape: Shape, size: int, copies: int) -> Cost:
    body, small = json.dumps(shape.make(size)).encode(), json.dumps(said("hello")).encode()
    with capped_router(shape.model) as (url, pid), ThreadPoolExecutor(copies) as clients:
        post(url + CHAT, small)
        before, delay = megabytes(pid, "VmHWM"), 0.0
        posts = [clients.submit(post, url + shape.path, body) for _ in range(copies)]
        while True:
            is_over = all(sent.done() for sent in posts)
            status, seconds = post(url + CHAT, small)
            if status != 200:
                sys.exit(f"beside {shape.name}, a small request got {status}")
            delay = max(delay, seconds)
            if is_over:
                break
            time.sleep(0.02)
        statuses, times = zip(*(sent.result() for sent in posts), strict=True)
        return Cost(sorted(set(statuses)), max(times), megabytes(pid, "VmHWM") - before, delay)


def describe(cost: Cost) -> str:
    statuses = " and ".join(map(str, cost.statuses))
    return f"{statuses}, {cost.seconds:.2f} s, {cost.megabytes:.0f} MB"


def report(shape: Shape) -> bool:
    """Prints its row, and says whether it is within the bounds."""
    usual, tenfold = (measure(shape, times * USUAL_BYTES, 1) for times in (1, 10))
    largest = measure(shape, shape.largest, AT_ONCE)
    delay = max(cost.delay_seconds for cost in (usual, tenfold, largest))
    is_met = (
        tenfold.seconds <= LINEAR * max(usual.seconds, FLOOR_SECONDS)
        and tenfold.megabytes <= LINEAR * max(usual.megabytes, FLOOR_MEGABYTES)
        and delay <= LONGEST_DELAY_SECONDS
    )
    costs = " | ".join(map(describe, (usual, tenfold, largest)))
    print(
        f"| {shape.name} | {costs} | {delay:.2f} s | {'yes' if is_met else '**no**'} |", flush=True
    )
    return is_met


if __name__ == "__main__":
    print("| Body | 0.4 MB | 4 MB | Four of the largest | Slowest small request | Met |")
    print("| --- " * 6 + "|")
    chosen = [shape for shape in SHAPES if " ".join(sys.argv[1:]) in shape.name]
    sys.exit(list(map(report, chosen)).count(False))
