"""Times Baton's rooms and NIXL's writes, turn about, and prints their ratios.

Both write 64 MiB of consecutive pages to shuffled slots. NIXL computes no checksum, and over
shared memory it is given the faster of its two settings. Each figure is a median over --rounds.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from harness import HERE, TARGET

NIXL = "nixl-cu12==1.5.1"
PAGE_KIB = ["32", "256"]
NIXL_SETTINGS = {
    "shm": ["--tls posix,cma,tcp", "--tls posix,cma,tcp --shm-errors"],
    "tcp": ["--tls tcp"],
}


def results(command: list[str]) -> list[dict[str, Any]]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def install_nixl(peers: Path) -> str:
    home = peers / "nixl"
    if not (home / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in (["numpy"], ["--no-deps", NIXL]):
            subprocess.run([str(home / "bin/pip"), "install", "--quiet", *packages], check=True)
        (home / ".installed").touch()
    return str(home / "bin/python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=TARGET / "peers", help="where NIXL goes")
    args = parser.parse_args()
    nixl = [install_nixl(args.peers), str(HERE / "nixl_bench.py"), "--page-kib", *PAGE_KIB]
    baton = [str(TARGET / "release/baton"), "bench", "transfer", "--json"]

    print(
        "| Transport | Page, KiB | NIXL, GB/s | Bare | Verified | Bare / NIXL | Verified / NIXL |"
    )
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for link, settings in NIXL_SETTINGS.items():
        rates: dict[tuple[str, str], list[float]] = defaultdict(list)
        for _ in range(args.rounds):
            for ours in results([*baton, "--transport", link, "--page-kib", ",".join(PAGE_KIB)]):
                for kind in ("bare", "verified"):
                    rates[kind, str(ours["page_kib"])].append(ours[f"{kind}_gb_s"])
            for setting in settings:
                for theirs in results(nixl + setting.split()):
                    rates[setting, str(theirs["page_kib"])].append(theirs["median_gb_s"])
        median = {key: statistics.median(values) for key, values in rates.items()}
        for page in PAGE_KIB:
            peer = max(median[setting, page] for setting in settings)
            bare, verified = median["bare", page], median["verified", page]
            figures = (peer, bare, verified, bare / peer, verified / peer)
            print(f"| {link} | {page} |" + "".join(f" {figure:.2f} |" for figure in figures))


if __name__ == "__main__":
    main()
