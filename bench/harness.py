"""Starts servers, loads them, and prints what was measured."""

from __future__ import annotations

import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target"))
START_SECONDS = 1800


class Row(NamedTuple):
    work: str
    figure: str
    beside: str = ""

    @staticmethod
    def ratio(work: str, ours: float, peer: tuple[str, float]) -> Row:
        """Of tokens a second."""
        name, theirs = peer
        return Row(work, f"{ours:.0f} tokens/s", f"{ours / theirs:.2f} × {name} ({theirs:.0f})")


def print_table(rows: Iterable[Row]) -> None:
    print("| Work | Baton | Beside it |\n| --- | --- | --- |")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def in_turns(rounds: int, sides: Sequence[Callable[[], float]]) -> list[float]:
    """The median of each side. They take turns, since a machine's speed drifts."""
    runs = [[side() for side in sides] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*runs, strict=True)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return bytes(response.read())
    except OSError:
        return b""


@contextmanager
def serving(
    command: list[str | Path], url: str = "", ready: tuple[str, bytes] = ("/health", b"ok")
) -> Iterator[None]:
    """Runs a server. With a `url`, it waits until the path in `ready` gives the text in it."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while url and ready[1] not in fetch(url + ready[0]):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


@contextmanager
def cluster(flags: str = "") -> Iterator[tuple[str, Path]]:
    """Runs `baton up`, and gives its URL and its state folder."""
    with tempfile.TemporaryDirectory() as state:
        port = str(free_port())
        url, up = f"http://127.0.0.1:{port}", ["up", "--port", port, "--state-dir", state]
        with serving([TARGET / "release/baton", *up, *flags.split()], url):
            yield url, Path(state)


@contextmanager
def instant_router(
    launcher: str, shared: Sequence[str] = (), flags: str = ""
) -> Iterator[tuple[int, int]]:
    """Runs a router under `launcher`, before a worker that answers at once. Both get the `shared`
    flags. Gives the router's port and its process."""
    port, worker = free_port(), free_port()
    url, programs = f"http://127.0.0.1:{port}", TARGET / "release"
    own = f"{flags} --port {port} --decode-workers 127.0.0.1:{worker}".split()
    with (
        tempfile.TemporaryDirectory() as state,
        serving([programs / "examples/instant_worker", *shared, "--port", str(worker)]),
        serving(
            [*launcher.split(), programs / "baton-router", *shared, *own, "--state-dir", state], url
        ),
    ):
        yield port, json.loads(fetch(f"{url}/server_info"))["router"]["pid"]


class Streamed(NamedTuple):
    first_seconds: float
    # Tokens a second, after the first.
    rate: float
    text: str


def stream(url: str, asked: Mapping[str, object]) -> Streamed:
    """Times one completion, which is as long as it may be."""
    body = {"stream": True, "ignore_eos": True, "return_token_ids": True, **asked}
    sent = time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode(), 600) as reply:
        lines = (line for line in reply if line.startswith(b"data: {"))
        times, events = zip(*((time.monotonic(), line[6:]) for line in lines), strict=True)
    if len(times) != asked["max_tokens"]:
        sys.exit(f"only {len(times)} tokens came: {events[-1]!r}")
    text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
    return Streamed(times[0] - sent, (len(times) - 1) / max(times[-1] - times[0], 1e-9), text)


def random_prompt(tokens: int) -> list[int]:
    """Ids of which no cache has seen the like, and that every model here has."""
    return random.choices(range(20, 380), k=tokens)


def run_load(url: str, load: str, tries: int = 1) -> Any:
    """Each try has prompts of its own."""
    command = [sys.executable, str(HERE / "loadgen.py"), *load.split(), "--base-url", f"{url}/v1"]
    for _ in range(tries):
        ran = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
        if not ran.returncode:
            return json.loads(ran.stdout)
        models = fetch(f"{url}/v1/models").decode()
        print(f"`{load}` failed on the server of {models}:\n{ran.stdout}", file=sys.stderr)
    sys.exit(1)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, name: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6
