"""Times `--speculate ngram` beside `off`, and requires the same text."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

from harness import HERE, Row, cluster, stream

PASSAGE = (HERE.parent / "LICENSE-MIT").read_text()
COPY = {"prompt": f"{PASSAGE}\n{PASSAGE.partition(' charge')[0]}", "temperature": 0}
FREE = {"prompt": "A short history of the steam engine.\n\nIn 1712", "temperature": 0.7}
ROUNDS = 7


def at_once(url: str, asked: dict[str, object], seeds: range) -> tuple[float, list[str]]:
    """The tokens a second of all streams, and their texts."""
    tokens = 160 if len(seeds) == 1 else 64
    began = time.monotonic()
    with ThreadPoolExecutor(len(seeds)) as pool:
        bodies = [asked | {"max_tokens": tokens, "seed": seed} for seed in seeds]
        replies = list(pool.map(lambda body: stream(url, body), bodies))
    whole = tokens * len(seeds) / (time.monotonic() - began)
    return replies[0].rate if len(seeds) == 1 else whole, [reply.text for reply in replies]


def rows() -> Iterator[Row]:
    with cluster("--speculate off") as (off, _), cluster("--speculate ngram") as (ngram, _):
        for name, asked, streams in [
            ("Copying a passage", COPY, 1),
            ("Free text, 1 stream,", FREE, 1),
            ("Free text, 32 streams,", FREE, 32),
        ]:
            seeds = [range(at * streams, (at + 1) * streams) for at in range(ROUNDS)]
            runs = [[at_once(url, asked, own) for url in (off, ngram)] for own in seeds]
            if any(plain[1] != drafted[1] for plain, drafted in runs):
                sys.exit(f"the replies differ: {runs}")
            words = runs[0][0][1][0].split()
            same = SequenceMatcher(None, words, PASSAGE.split(), False).get_matching_blocks()
            if asked is COPY and sum(block.size for block in same) < 0.9 * len(words):
                sys.exit(f"the model did not copy: {runs[0]}")
            slow, fast = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
            yield Row.ratio(f"{name} with `ngram`", fast, ("`off`", slow))
