"""Shows that a tiny V4's costs follow its actual context, not the configured maximum."""

from __future__ import annotations

import json
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

from serving import HERE, TARGET, fetch, free_port, megabytes, serving

MODEL = HERE.parent / "tests/fixtures/models/dsv4-tiny-bf16"
STEPS = 500
ROUNDS = 7


@contextmanager
def cluster(max_context: int) -> Iterator[str]:
    port = free_port()
    with tempfile.TemporaryDirectory() as state:
        up = [str(TARGET / "release/baton"), "up", f"--port={port}", f"--state-dir={state}"]
        flags = [f"--model={MODEL}", f"--max-context={max_context}", "--cache-tokens=1048576"]
        with serving(up + flags, f"http://127.0.0.1:{port}/health", b"ok"):
            yield f"http://127.0.0.1:{port}"


def complete(url: str, prompt_tokens: int, tokens: int) -> tuple[float, float]:
    """The seconds until the first token, and those of each step after it."""
    body = {
        "prompt": random.Random(0).choices(range(20, 380), k=prompt_tokens),
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }
    sent = time.monotonic()
    with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        arrivals = [time.monotonic() for line in response if b'"token_ids"' in line]
    if len(arrivals) != tokens:
        raise RuntimeError(f"{len(arrivals)} of {tokens} tokens came")
    return arrivals[0] - sent, (arrivals[-1] - arrivals[0]) / (tokens - 1)


def main() -> None:
    with cluster(8192) as small, cluster(1 << 20) as large:
        runs = [[complete(url, 2048, STEPS)[1] for url in (small, large)] for _ in range(ROUNDS)]
    at_8k, at_1m = (statistics.median(side) * 1e6 for side in zip(*runs, strict=True))
    print(f"A decode step at 2k tokens: {at_8k:.0f} us with --max-context 8k, {at_1m:.0f} with 1M")
    print(f"Ratio: {at_1m / at_8k:.2f}")

    peaks = []
    for tokens in (8_000, 80_000):
        with cluster(1 << 20) as url:
            seconds, _ = complete(url, tokens, 8)
            workers = json.loads(fetch(f"{url}/workers"))["workers"]
            peaks.append({w["role"]: megabytes(w["pid"], "VmHWM") for w in workers})
        shown = ", ".join(f"{role} {peak:.0f} MB" for role, peak in peaks[-1].items())
        print(f"A prompt of {tokens:,} tokens: {seconds:.1f} s; peak RSS of {shown}")
    short, long = peaks
    print("Ratios:", ", ".join(f"{role} {long[role] / short[role]:.2f}" for role in short))


if __name__ == "__main__":
    main()
