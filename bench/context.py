"""Shows that a tiny V4's costs follow its actual context, not the configured maximum."""

from __future__ import annotations

import json
import statistics
from contextlib import AbstractContextManager
from pathlib import Path

from harness import HERE, cluster, fetch, megabytes, random_prompt, stream

MODEL = HERE.parent / "tests/fixtures/models/dsv4-tiny-bf16"
STEPS = 500
ROUNDS = 7


def up(max_context: int) -> AbstractContextManager[tuple[str, Path]]:
    return cluster(f"--model={MODEL} --max-context={max_context} --cache-tokens=1048576")


def complete(url: str, prompt_tokens: int, tokens: int) -> tuple[float, float]:
    """The seconds until the first token, and those of each step after it."""
    reply = stream(url, {"prompt": random_prompt(prompt_tokens), "max_tokens": tokens})
    return reply.first_seconds, 1 / reply.rate


def main() -> None:
    with up(8192) as (small, _), up(1 << 20) as (large, _):
        runs = [[complete(url, 2048, STEPS)[1] for url in (small, large)] for _ in range(ROUNDS)]
    at_8k, at_1m = (statistics.median(side) * 1e6 for side in zip(*runs, strict=True))
    print(f"A decode step at 2k tokens: {at_8k:.0f} us with --max-context 8k, {at_1m:.0f} with 1M")
    print(f"Ratio: {at_1m / at_8k:.2f}")

    peaks = []
    for tokens in (8_000, 80_000):
        with up(1 << 20) as (url, _):
            seconds, _ = complete(url, tokens, 8)
            workers = json.loads(fetch(f"{url}/workers"))["workers"]
            peaks.append({w["role"]: megabytes(w["pid"], "VmHWM") for w in workers})
        shown = ", ".join(f"{role} {peak:.0f} MB" for role, peak in peaks[-1].items())
        print(f"A prompt of {tokens:,} tokens: {seconds:.1f} s; peak RSS of {shown}")
    short, long = peaks
    print("Ratios:", ", ".join(f"{role} {long[role] / short[role]:.2f}" for role in short))


if __name__ == "__main__":
    main()
