"""Runs `baton soak` on a tiny V4 with every tier on, while workers are killed.

The router and the first worker of each role are spared, so that their memory can be watched. A
worker's RSS counts the pools of the peers that it writes to, so the pools are small enough to fill
at once, which also sends prefixes down to the tiers.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from harness import HERE, TARGET, cluster, fetch, megabytes, random_prompt

BATON = str(TARGET / "release/baton")
MODEL = HERE.parent / "tests/fixtures/models/dsv4-tiny-bf16"
FLAGS = (
    "--prefill 2 --decode 2 --threads 1 --cache-tokens 49152 --cache-snapshots 64"
    " --host-cache-mb 24 --disk-cache-mb 256 --capture-hours 1 --capture-mb 32"
)
SAMPLE_SECONDS = 5
KILL_EVERY = 6
MOST_GROWTH = 1.1
ID_SESSIONS = 12
LEAST_MATCHES = 2000


def talk_in_ids(url: str, until: float) -> None:
    """Random text does not come back as the same tokens, and only those have pages compared."""
    while time.monotonic() < until:
        tokens = random_prompt(20)
        for _ in range(4):
            body = {"prompt": tokens, "max_tokens": 260, "ignore_eos": True}
            data = json.dumps(body | {"return_token_ids": True}).encode()
            with urllib.request.urlopen(f"{url}/v1/completions", data, 600) as reply:
                tokens += json.load(reply)["choices"][0]["token_ids"] + random_prompt(20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=12)
    # More sessions keep requests queued on two cores, and workers then get to few checks.
    parser.add_argument("--sessions", type=int, default=16)
    parser.add_argument("--spot-check", type=float, default=0.3)
    asked = parser.parse_args()
    seconds = 60 * asked.minutes

    with cluster(f"--model {MODEL} {FLAGS} --spot-check {asked.spot_check}") as (url, state):
        info = json.loads(fetch(f"{url}/server_info"))
        spared = {w["id"]: w["pid"] for w in info["workers"] if w["id"].endswith("-0")}
        spared["router"] = info["router"]["pid"]
        samples: dict[str, list[tuple[float, int]]] = {name: [] for name in spared}
        options = f"--seconds {seconds} --turns 6 --words 25 --max-tokens 32 --replays 200"
        command = [BATON, "soak", "--url", url, "--logprobs", *options.split()]
        kills, began = 0, time.monotonic()
        command += ["--sessions", str(asked.sessions), "--report", str(state / "soak.json")]
        with subprocess.Popen(command), ThreadPoolExecutor(ID_SESSIONS) as pool:
            talks = [pool.submit(talk_in_ids, url, began + seconds) for _ in range(ID_SESSIONS)]
            while time.monotonic() < began + seconds - SAMPLE_SECONDS:
                time.sleep(SAMPLE_SECONDS)
                for name, pid in spared.items():
                    files = len(os.listdir(f"/proc/{pid}/fd"))
                    samples[name].append((megabytes(pid, "VmRSS"), files))
                if len(samples["router"]) % KILL_EVERY == 0:
                    workers = json.loads(fetch(f"{url}/workers") or "{}").get("workers", [])
                    others = [w for w in workers if w["id"] not in spared and w["state"] == "ready"]
                    for worker in random.sample(others, min(1, len(others))):
                        os.kill(worker["pid"], signal.SIGKILL)
                        kills += 1
        for talk in talks:
            talk.result()
        report = json.loads((state / "soak.json").read_text())
        verify = subprocess.run([BATON, "audit", "verify", "--json", state], capture_output=True)
        audit = json.loads(verify.stdout)
        metrics = fetch(f"{url}/metrics").decode().splitlines()

    print(f"\n{kills} workers were killed.")
    print({name: n for name, n in audit.items() if isinstance(n, int)}, audit["cache_damage"])
    watched = ("baton_cache_hit", "baton_failovers", "baton_verifications", "baton_spot")
    print(*(line for line in metrics if line.startswith(watched)), sep="\n")
    print("\n| Process | RSS in each quarter, MB | File descriptors |\n| --- | --- | --- |")
    is_flat = True
    for name, series in samples.items():
        size, cells = len(series) // 4, []
        for values in zip(*series, strict=True):
            quarters = [statistics.median(values[at * size :][:size]) for at in range(4)]
            is_flat &= quarters[3] <= MOST_GROWTH * quarters[1]
            cells.append(", ".join(f"{value:.0f}" for value in quarters))
        print(f"| {name} | {' | '.join(cells)} |")
    # Random weights write markup as often as anything else, so leaks mean nothing here.
    faults = report["errors"] + report["differing_replays"] + audit["mismatched"]
    faults += len(audit["mismatched_checks"])
    for kind in ("pages", "spot_check"):
        own = (line for line in metrics if f'kind="{kind}",outcome="match"' in line)
        if sum(float(line.split()[-1]) for line in own) < LEAST_MATCHES:
            print(f"Fewer than {LEAST_MATCHES} checks of kind {kind} ran. Was the machine busy?")
            faults += 1
    hits = [line.split() for line in metrics if line.startswith("baton_cache_hit")]
    faults += sum(
        not any(f'tier="{tier}"' in name and float(count) > 0 for name, count in hits)
        for tier in ("host", "disk")
    )
    sys.exit(0 if is_flat and faults == 0 and not audit["cache_damage"] else 1)


if __name__ == "__main__":
    main()
