"""Prints the tokens a second of `Llama.eval`: one stream, with no HTTP and no sampling."""

import random
import sys
import time

from llama_cpp import Llama

path, threads, work, count = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
model = Llama(
    path, n_ctx=4096, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
)
tokens = random.choices(range(100, 30_000), k=count)
model.eval(tokens[:48])
if work == "prefill":
    model.reset()
start = time.monotonic()
for batch in [tokens] if work == "prefill" else [[token] for token in tokens]:
    model.eval(batch)
print(count / (time.monotonic() - start))
