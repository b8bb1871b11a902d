"""One key's short request beside another's flood, and two floods of different weights."""

import contextlib
import json
import statistics
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator

from harness import Row, cluster, random_prompt

WEIGHTS = {"flood": 1, "light": 1, "heavy": 3}
CHUNK_TOKENS = 256


def tokens(url: str, key: str, prompt_tokens: int, max_tokens: int) -> Iterator[bytes]:
    body = {"prompt": random_prompt(prompt_tokens), "max_tokens": max_tokens, "seed": 1}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    asked = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    asked.add_header("x-api-key", key)
    with urllib.request.urlopen(asked, timeout=600) as reply:
        yield from (line for line in reply if line.startswith(b"data: {"))


def seconds(url: str, prompt_tokens: int, max_tokens: int) -> float:
    """The median of five requests of the key `light`."""

    def once() -> float:
        began = time.monotonic()
        list(tokens(url, "light", prompt_tokens, max_tokens))
        return time.monotonic() - began

    return statistics.median(once() for _ in range(5))


@contextlib.contextmanager
def flooded(
    streams: dict[str, int], lengths: tuple[int, int]
) -> Iterator[tuple[str, Counter[str]]]:
    """A cluster on which each key keeps so many requests going, and the tokens that they get."""
    counts: Counter[str] = Counter()

    def keep_going(key: str) -> None:
        # It ends with the cluster.
        with contextlib.suppress(Exception):
            while True:
                for _ in tokens(url, key, *lengths):
                    counts[key] += 1

    with tempfile.NamedTemporaryFile("w") as keys:
        for name, weight in WEIGHTS.items():
            print(f"[[key]]\nname = '{name}'\nsecret = '{name}'\nweight = {weight}", file=keys)
        keys.flush()
        with cluster(f"--keys {keys.name} --max-running 32 --drain-seconds 0") as (url, _):
            for key in Counter(streams).elements():
                threading.Thread(target=keep_going, args=(key,), daemon=True).start()
            time.sleep(5 if streams else 0)
            yield url, counts


def rows() -> Iterator[Row]:
    with flooded({}, (0, 0)) as (url, _):
        alone, chunk = seconds(url, 32, 16), seconds(url, CHUNK_TOKENS, 1)
    for name, lengths in [("replies", (16, 2000)), ("prompts", (2000, 16))]:
        with flooded({"flood": 48}, lengths) as (url, _):
            beside = seconds(url, 32, 16)
        limit = f"{beside / alone:.1f} × alone ({alone:.2f}); a chunk takes {chunk:.2f}"
        yield Row(f"A short request beside 48 long {name}", f"{beside:.2f} s", limit)
    for heavy in (48, 16):
        with flooded({"heavy": heavy, "light": 48}, (16, 64)) as (_, counts):
            before = counts.copy()
            time.sleep(20)
            got = counts - before
        yield Row(
            f"Tokens for weights 3 and 1, with {heavy} and 48 requests",
            f"{got['heavy'] / got['light']:.2f} to 1",
            f"{got.total() / 20:.0f}/s in all",
        )
