"""Times PyTorch's own kernels at the shapes of one rank in four of DeepSeek-V4-Flash."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

# Each call takes the next of several copies of its weights, which together overflow any L2.
ROTATED_BYTES = 384 << 20
MOST_COPIES = 64
ROUNDS = 9
PRODUCTS = [(1536, 4096), (8192, 1024), (4096, 2048)]
EXPERTS_HERE, PICKS_HERE = 64, 1.5
ENTRIES, PICKED, WINDOW, HEADS, HEAD_WIDTH = 8192, 512, 128, 16, 512

Call = Callable[[], object]


@dataclass
class Case:
    name: str
    bytes: int
    flop: int
    prepare: Callable[[], Call]


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def bf16_product(rows: int, outputs: int, inputs: int) -> Call:
    return partial(torch.nn.functional.linear, noise(rows, inputs), noise(outputs, inputs))


def fp8_product(rows: int, outputs: int, inputs: int) -> Call:
    x, weights = (noise(count, inputs).to(torch.float8_e4m3fn) for count in (rows, outputs))
    one = torch.ones(())
    return partial(torch._scaled_mm, x, weights.t(), one, one, out_dtype=torch.bfloat16)


def grouped_product(visits: int, experts: int) -> Call:
    ends = (torch.arange(1, experts + 1) * visits // experts).to(torch.int32)
    weights = noise(experts, 4096, 4096).transpose(1, 2)
    return partial(torch._grouped_mm, noise(visits, 4096), weights, offs=ends)


def top_k(rows: int) -> Call:
    return partial(torch.topk, torch.randn(rows, ENTRIES), PICKED, sorted=False)


def attention(rows: int) -> Call:
    # All heads share their keys, so they are given as the queries of one head.
    queries, keys = (noise(rows, 1, count, HEAD_WIDTH) for count in (HEADS, PICKED + WINDOW))
    return partial(torch.nn.functional.scaled_dot_product_attention, queries, keys, keys)


def cases(rows: int) -> Iterator[Case]:
    for outputs, inputs in PRODUCTS:
        size, shape = outputs * inputs, f"{outputs} x {inputs}"
        for name, width, product in [("bf16", 2, bf16_product), ("FP8", 1, fp8_product)]:
            prepare = partial(product, rows, outputs, inputs)
            yield Case(f"{name} {shape}", width * size, 2 * rows * size, prepare)
    visits, size = round(rows * PICKS_HERE), 4096 * 4096
    experts = min(visits, EXPERTS_HERE)
    prepare = partial(grouped_product, visits, experts)
    yield Case(
        f"bf16 gate and up, {experts} experts", 2 * experts * size, 2 * visits * size, prepare
    )
    yield Case(f"top {PICKED} of {ENTRIES}", 4 * rows * ENTRIES, 0, partial(top_k, rows))
    read = rows * (PICKED + WINDOW) * HEAD_WIDTH
    yield Case("attention", 2 * read, 4 * HEADS * read, partial(attention, rows))


def seconds_on_gpu(calls: list[Call]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times: list[float] = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def seconds_on_cpu(calls: list[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def measure(case: Case, device: str) -> str:
    copies = min(MOST_COPIES, -(-ROTATED_BYTES // case.bytes)) if device == "cuda" else 1
    try:
        calls = [case.prepare() for _ in range(copies)]
        calls[0]()
        seconds = (seconds_on_gpu if device == "cuda" else seconds_on_cpu)(calls) / copies
    except (AttributeError, RuntimeError) as error:
        return f"  not timed: {str(error).splitlines()[0]}"
    gigabytes, gigaflop = case.bytes / seconds / 1e9, case.flop / seconds / 1e9
    return f"{seconds * 1e6:>11.1f}{gigabytes:>9.1f}{gigaflop:>10.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    print(f"PyTorch {torch.__version__}")
    print(f"{'rows':>5}  {'':<30}{'µs':>11}{'GB/s':>9}{'GFLOP/s':>10}")
    for rows in arguments.rows:
        for case in cases(rows):
            print(f"{rows:>5}  {case.name:<30}{measure(case, arguments.device)}")


if __name__ == "__main__":
    main()
