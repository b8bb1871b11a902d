"""Times one stream with `--speculate off` and with `ngram`, and requires the same text."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator
from difflib import SequenceMatcher

from harness import HERE, Row, cluster, stream

PASSAGE = (HERE.parent / "LICENSE-MIT").read_text()
COPY = {"prompt": f"{PASSAGE}\n{PASSAGE.partition(' charge')[0]}", "temperature": 0}
FREE = {"prompt": "A short history of the steam engine.\n\nIn 1712", "temperature": 0.7}


def rows() -> Iterator[Row]:
    with cluster("--speculate off") as (off, _), cluster("--speculate ngram") as (ngram, _):
        for name, asked in [("Copying a passage", COPY), ("Free text", FREE)]:
            body = asked | {"max_tokens": 160, "seed": 1}
            runs = [[stream(url, body) for url in (off, ngram)] for _ in range(5)]
            if len({reply.text for run in runs for reply in run}) > 1:
                sys.exit(f"the replies differ: {runs}")
            words = runs[0][0].text.split()
            same = SequenceMatcher(None, words, PASSAGE.split(), False).get_matching_blocks()
            if asked is COPY and sum(block.size for block in same) < 0.9 * len(words):
                sys.exit(f"the model did not copy: {runs[0]}")
            slow, fast = (statistics.median(run[side].rate for run in runs) for side in (0, 1))
            yield Row.ratio(f"{name} with `ngram`", fast, ("`off`", slow))
