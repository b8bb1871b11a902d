"""Measures the prefix cache and placement on SmolLM2, and what a room costs a short suffix."""

from __future__ import annotations

import json
import re
import statistics

from harness import cluster, fetch, random_prompt, run_load, stream

CLUSTERS = [
    ("1 + 1", ""),
    ("2 + 2", "--prefill 2 --decode 2 --threads 1"),
    ("2 + 2, round-robin", "--prefill 2 --decode 2 --threads 1 --placement round-robin"),
]
SUFFIXES = [1, 4, 8, 16, 32, 64]
PREFIX_TOKENS = 512


def busiest(url: str) -> float:
    """The most requests that a worker was given, over the mean of its role."""
    metrics = fetch(f"{url}/metrics").decode()
    shares = []
    for role in ("prefill", "decode"):
        pattern = rf'baton_placements_total.*worker_role="{role}".* (\d+)'
        counts = [int(count) for count in re.findall(pattern, metrics)]
        shares.append(max(counts) / statistics.mean(counts))
    return max(shares)


def report_agents() -> None:
    print("| Workers | Time, s | Later TTFT, s | Reused | Busiest | Pages in a room |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, flags in CLUSTERS:
        with cluster(flags) as (url, state):
            report = run_load(url, "agent")
            logs = [log.read_text().splitlines() for log in state.glob("audit/decode-*")]
            rooms = [json.loads(line)["contents"] for log in logs for line in log]
            pages = statistics.mean(room["pools"][0]["pages"] for room in rooms)
            later = report["later_turn_ttft_ms"]
            ttft = f"{later['p50'] / 1e3:.1f} / {later['p99'] / 1e3:.1f}"
            figures = f"{report['reused_share']:.1%} | {busiest(url):.2f} | {pages:.1f}"
            print(f"| {name} | {report['seconds']:.0f} | {ttft} | {figures} |", flush=True)


def first_token_ms(url: str, prompt: list[int]) -> float:
    return 1e3 * stream(url, {"prompt": prompt, "max_tokens": 1}).first_seconds


def report_suffixes() -> None:
    print("\n| Uncached tokens | " + " | ".join(map(str, SUFFIXES)) + " |")
    print("| --- " * (1 + len(SUFFIXES)) + "|")
    for name, below in [("through a room, ms", 0), ("on decode, ms", 1000)]:
        with cluster(f"--local-prefill-below {below}") as (url, _):
            prefix = random_prompt(PREFIX_TOKENS)
            first_token_ms(url, prefix + random_prompt(1))
            times = [
                statistics.median(
                    first_token_ms(url, prefix + random_prompt(count + 1)) for _ in range(7)
                )
                for count in SUFFIXES
            ]
            print(f"| {name} | " + " | ".join(f"{ms:.0f}" for ms in times) + " |")


if __name__ == "__main__":
    report_agents()
    report_suffixes()
