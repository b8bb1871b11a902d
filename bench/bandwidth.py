"""How fast all the cores together can read memory."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

BYTES, PASSES = 1 << 30, 7


def read(size: int, barrier: Barrier, spans: SimpleQueue[tuple[float, float]]) -> None:
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for at in range(0, size, mmap.PAGESIZE):
            memory[at] = 1
        for _ in range(PASSES):
            barrier.wait()
            start = time.monotonic()
            # This is the C library's `memchr`, with the widest vectors that there are.
            assert memory.find(b"x", 0) < 0
            spans.put((start, time.monotonic()))


def bytes_per_second() -> float:
    """The best of several passes over 1 GiB."""
    cores = len(os.sched_getaffinity(0))
    spans: SimpleQueue[tuple[float, float]] = multiprocessing.SimpleQueue()
    arguments = (BYTES // cores, multiprocessing.Barrier(cores), spans)
    for _ in range(cores):
        multiprocessing.Process(target=read, args=arguments).start()
    passes = [[spans.get() for _ in range(cores)] for _ in range(PASSES)]
    return BYTES / min(max(end for _, end in own) - min(own)[0] for own in passes)


if __name__ == "__main__":
    print(f"{bytes_per_second() / 1e9:.1f} GB/s")
