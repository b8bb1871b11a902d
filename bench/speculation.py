"""Times one stream with `--speculate off` and with `ngram`, turn about, and compares their text."""

from __future__ import annotations

import json
import statistics
import sys
import time
import urllib.request
from difflib import SequenceMatcher

from serving import HERE, cluster

ROUNDS = 5
PASSAGE = (HERE.parent / "LICENSE-MIT").read_text()
COPYING = "copying a passage"
REQUESTS: dict[str, dict[str, object]] = {
    COPYING: {"prompt": f"{PASSAGE}\n{PASSAGE.partition(' charge')[0]}", "temperature": 0},
    "free text": {"prompt": "A short history of the steam engine.\n\nIn 1712", "temperature": 0.7},
}


def generate(url: str, asked: dict[str, object]) -> tuple[float, str]:
    """Gives the tokens a second after the first, and the text."""
    body = asked | {"max_tokens": 160, "seed": 1, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=60) as response:
        lines = (line for line in response if line.startswith(b"data: {"))
        times, events = zip(*((time.monotonic(), json.loads(x[6:])) for x in lines), strict=True)
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    return (events[-1]["usage"]["completion_tokens"] - 1) / (times[-1] - times[0]), text


def main() -> None:
    with cluster("--speculate off") as (off, _), cluster("--speculate ngram") as (ngram, _):
        print("| Reply | `off`, tokens/s | `ngram`, tokens/s | Ratio |\n| --- | --- | --- | --- |")
        for name, asked in REQUESTS.items():
            runs = [[generate(url, asked) for url in (off, ngram)] for _ in range(ROUNDS)]
            if len({text for run in runs for _, text in run}) > 1:
                sys.exit(f"the replies differ: {runs}")
            words = runs[0][0][1].split()
            same = SequenceMatcher(None, words, PASSAGE.split(), False).get_matching_blocks()
            if name == COPYING and sum(block.size for block in same) < 0.9 * len(words):
                sys.exit(f"the model did not copy: {runs[0]}")
            slow, fast = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
            print(f"| {name} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} |", flush=True)


if __name__ == "__main__":
    main()
