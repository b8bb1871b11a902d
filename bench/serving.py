"""Runs the same loads on Baton and on Ollama F16, turn about, and prints their ratios.

Only one server is under load at a time. Each figure is the median of --rounds runs.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target"))
START_SECONDS = 900
IDLE_SECONDS = 10

# Each load's name, its arguments to loadgen.py and the figure to read.
LOADS = [
    ("prefill, 512 tokens", "prefill --requests 2", "prompt_tok_s"),
    ("prefill, 2,048 tokens", "prefill --requests 1 --prompt-tokens 2048", "prompt_tok_s"),
    ("decode, 1 stream", "decode --streams 1 --max-tokens 64", "steady_tok_s"),
    ("decode, 8 streams", "decode --streams 8 --max-tokens 64", "steady_tok_s"),
    ("decode, 32 streams", "decode --streams 32 --max-tokens 96", "steady_tok_s"),
]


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
def serving(command: list[str], ready_url: str, ready_text: bytes) -> Iterator[None]:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while ready_text not in fetch(ready_url):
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
        url = f"http://127.0.0.1:{port}"
        up = [str(TARGET / "release/baton"), "up", "--port", port, "--state-dir", state]
        with serving([*up, *flags.split()], f"{url}/health", b"ok"):
            yield url, Path(state)


def run_load(url: str, load: str) -> Any:
    command = [sys.executable, str(HERE / "loadgen.py"), *load.split(), "--base-url", f"{url}/v1"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure(url: str, load: str, figure: str) -> float:
    report = run_load(url, load)
    if report[figure] is None:
        sys.exit(f"{url} never had all its streams running at once: {report}")
    return float(report[figure])


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, name: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6


def report_idle(url: str) -> None:
    info = json.loads(fetch(f"{url}/server_info"))
    pids = {"router": info["router"]["pid"]} | {w["id"]: w["pid"] for w in info["workers"]}
    time.sleep(3)
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(IDLE_SECONDS)
    print("\n| Process | Idle CPU, % of a core | Idle RSS, MB | Peak RSS, MB |")
    print("| --- | --- | --- | --- |")
    for name, pid in pids.items():
        share = (cpu_seconds(pid) - before[name]) / IDLE_SECONDS * 100
        now, peak = megabytes(pid, "VmRSS"), megabytes(pid, "VmHWM")
        print(f"| {name} | {share:.1f} | {now:.0f} | {peak:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", default=str(TARGET / "peers"), help="where Ollama is installed")
    args = parser.parse_args()
    os.environ.setdefault("THREADS", str(len(os.sched_getaffinity(0))))

    port = str(free_port())
    ollama = f"http://127.0.0.1:{port}"
    with ExitStack() as stack:
        baton, _ = stack.enter_context(cluster())
        peer = ["bash", str(HERE / "peers/ollama.sh"), args.peers, port]
        stack.enter_context(serving(peer, f"{ollama}/v1/models", b"smollm2"))
        for url in (baton, ollama):
            measure(url, "prefill --requests 1 --prompt-tokens 64", "prompt_tok_s")

        print("| Load | Baton, tokens/s | Ollama F16, tokens/s | Ratio |")
        print("| --- | --- | --- | --- |")
        for name, load, figure in LOADS:
            runs = [
                [measure(url, load, figure) for url in (baton, ollama)] for _ in range(args.rounds)
            ]
            ours, theirs = (statistics.median(side) for side in zip(*runs, strict=True))
            print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)
        report_idle(baton)


if __name__ == "__main__":
    main()
