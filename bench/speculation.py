"""Times one stream with `--speculate off` and with `ngram`, turn about, and compares their text."""

from __future__ import annotations

import json
import statistics
import sys
import time
import urllib.request

from serving import HERE, cluster

ROUNDS = 5
PASSAGE = (HERE.parent / "LICENSE-MIT").read_text()
PROMPTS = {
    "copying a passage": f"{PASSAGE}\nHere is the same text again:\n\n{PASSAGE[:120]}",
    "free text": "A short history of the steam engine.\n\nIn 1712",
}


def generate(url: str, prompt: str) -> tuple[float, str]:
    """Gives the tokens a second after the first, and the text."""
    body = {"prompt": prompt, "max_tokens": 160, "temperature": 0.7, "seed": 1, "stream": True}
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
        for name, prompt in PROMPTS.items():
            runs = [[generate(url, prompt) for url in (off, ngram)] for _ in range(ROUNDS)]
            if len({text for run in runs for _, text in run}) > 1:
                sys.exit(f"the replies differ: {runs}")
            slow, fast = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
            print(f"| {name} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} |", flush=True)


if __name__ == "__main__":
    main()
