"""Times what the request log, capture and the checks cost."""

from __future__ import annotations

import json
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import Row, cluster, fetch, in_turns, run_load

from router import ask, chat, later_turn, router

ROUNDS = 5
# A hundred replies, so that the default share checks one in each round.
LOAD = (
    "agent --streams 25 --turns 4 --system-tokens 64 --prompt-tokens 8 --max-tokens 20"
    " --think-seconds 0"
)
SIDES = {
    "Agent sessions with the default spot checks": "",
    "The same with capture": "--capture-hours 1",
    "The same with every reply checked": "--spot-check 1",
}


def recorder_share(pid: int) -> float:
    """Of the processor time of all the router's threads that are still there."""
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    times = [int((thread / "schedstat").read_text().split()[0]) for thread in threads]
    names = [(thread / "comm").read_text().strip() for thread in threads]
    return times[names.index("recorder")] / sum(times)


def router_rows() -> Iterator[Row]:
    for name, flags in [("The request log", ""), ("The log and capture", "--capture-hours 1")]:
        with router(flags) as (port, pid), socket.create_connection(("127.0.0.1", port)) as client:
            small = chat([{"role": "user", "content": "Say hello."}], 1)
            for _ in range(5000):
                ask(client, small)
            share = recorder_share(pid)
            turn = statistics.median(later_turn(client)[1] for _ in range(3))
            beside = f"a turn of 80,000 tokens: {turn:.1f} ms"
            yield Row(f"{name}, for requests of one token", f"{share:.0%} of the router", beside)


def seconds(url: str) -> float:
    """Until the checks that the load has caused are over too."""
    began = time.monotonic()
    run_load(url, LOAD)
    while any(worker["jobs"] for worker in json.loads(fetch(f"{url}/workers"))["workers"]):
        time.sleep(0.01)
    return time.monotonic() - began


def rows() -> Iterator[Row]:
    yield from router_rows()
    with ExitStack() as stack:
        urls = [stack.enter_context(cluster(own))[0] for own in ("--spot-check 0", *SIDES.values())]
        without, *others = in_turns(ROUNDS, [partial(seconds, url) for url in urls])
    for name, took in zip(SIDES, others, strict=True):
        yield Row(name, f"{took:.1f} s", f"{took / without:.3f} × `--spot-check 0` ({without:.1f})")
