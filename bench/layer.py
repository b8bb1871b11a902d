"""Times one stream through one DeepSeek-V4-Flash layer of real size, with random NVFP4 experts.

The layer is of the kind with an indexer. The vocabulary is tiny, so the output head costs nothing.
"""

from __future__ import annotations

import json
import math
import random
import shutil
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import bandwidth
from harness import HERE, TARGET, Row, cluster, in_turns, stream

FIXTURES = HERE.parent / "tests/fixtures"
VOCABULARY, EXPERTS, EXPERTS_USED = 384, 256, 6
UNIT = {"w1": [2048, 4096], "w3": [2048, 4096], "w2": [4096, 2048]}
WIDTHS = {"BF16": 2, "F32": 4}
# A name, a type and a shape.
Tensor = tuple[str, str, list[int]]


def layer() -> Iterator[Tensor]:
    fp8 = {"wq_a": [1024, 4096], "wq_b": [32768, 1024], "wkv": [512, 4096], "wo_a": [8192, 4096]}
    fp8 |= {"wo_b": [4096, 8192], "indexer.wq_b": [8192, 1024]}
    matrices = {f"attn.{name}": shape for name, shape in fp8.items()}
    for name, shape in (matrices | {f"ffn.shared_experts.{n}": s for n, s in UNIT.items()}).items():
        yield f"{name}.weight", "F8_E4M3", shape
        yield f"{name}.scale", "F8_E8M0", [size // 128 for size in shape]
    plain = {"attn_norm": [4096], "ffn_norm": [4096], "attn.q_norm": [1024], "attn.kv_norm": [512]}
    plain |= {"attn.indexer.weights_proj": [64, 4096], "ffn.gate": [EXPERTS, 4096]}
    exact = {"attn.attn_sink": [64], "ffn.gate.bias": [EXPERTS]}
    for at, width in [("attn.compressor", 512), ("attn.indexer.compressor", 128)]:
        plain |= {f"{at}.{name}": [2 * width, 4096] for name in ("wkv", "wgate")}
        plain[f"{at}.norm"], exact[f"{at}.ape"] = [width], [4, 2 * width]
    for at in ("hc_attn", "hc_ffn"):
        exact |= {f"{at}_fn": [24, 16384], f"{at}_base": [24], f"{at}_scale": [3]}
    yield from ((f"{name}.weight", "BF16", shape) for name, shape in plain.items())
    yield from ((name, "F32", shape) for name, shape in exact.items())
    for expert in range(EXPERTS):
        for name, (rows, columns) in UNIT.items():
            at = f"ffn.experts.{expert}.{name}"
            yield f"{at}.weight", "U8", [rows, columns // 2]
            yield f"{at}.weight_scale", "F8_E4M3", [rows, columns // 16]
            yield f"{at}.weight_scale_2", "F32", []


def size_of(tensor: Tensor) -> int:
    return WIDTHS.get(tensor[1], 1) * math.prod(tensor[2])


def noise(dtype: str) -> bytes:
    """Finite values of modest size, enough for the largest tensor."""
    values, width = bytearray(random.Random(dtype).randbytes(33 << 20)), WIDTHS.get(dtype, 1)
    keep, fixed = {"U8": (0xFF, 0), "F8_E4M3": (0xBF, 0), "F8_E8M0": (1, 122)}.get(
        dtype, (0x80, 60)
    )
    top = slice(width - 1, None, width)
    values[top] = values[top].translate(bytes(byte & keep | fixed for byte in range(256)))
    return bytes(values)


def write_checkpoint(folder: Path) -> None:
    config = json.loads((FIXTURES / "shapes/dsv4-flash/config.json").read_text())
    config |= {"num_hidden_layers": 1, "compress_ratios": [4], "num_hash_layers": 0}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCABULARY}))
    shutil.copy(FIXTURES / "models/dsv4-tiny-bf16/tokenizer.json", folder)
    tensors = [(f"layers.0.{name}", dtype, shape) for name, dtype, shape in layer()]
    tensors += [(f"{name}.weight", "BF16", [VOCABULARY, 4096]) for name in ("embed", "head")]
    tensors += [("norm.weight", "BF16", [4096]), ("hc_head_fn", "F32", [4, 16384])]
    tensors += [("hc_head_base", "F32", [4]), ("hc_head_scale", "F32", [1])]
    header, end = {}, 0
    for tensor in tensors:
        start, end = end, end + size_of(tensor)
        header[tensor[0]] = {"dtype": tensor[1], "shape": tensor[2], "data_offsets": [start, end]}
    text, pools = json.dumps(header).encode(), {d: noise(d) for d in {t[1] for t in tensors}}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            start = 4 * random.randrange(1 << 18)
            file.write(pools[tensor[1]][start : start + size_of(tensor)])


def rows() -> Iterator[Row]:
    shares = ((t, EXPERTS_USED / EXPERTS if ".experts." in t[0] else 1) for t in layer())
    step_bytes = sum(size_of(tensor) * share for tensor, share in shares)
    asked = {"prompt": list(range(20, 148)), "max_tokens": 200, "temperature": 2}
    with tempfile.TemporaryDirectory(dir=TARGET) as folder:
        write_checkpoint(Path(folder))
        with cluster(f"--model {folder} --prefill 0") as (url, _):
            sides = [lambda: step_bytes * stream(url, asked).rate, bandwidth.bytes_per_second]
            ours, ceiling = in_turns(5, sides)
    name = f"One V4-Flash layer, NVFP4, {step_bytes / 1e6:.0f} MB a token"
    beside = f"{ours / ceiling:.0%} of {ceiling / 1e9:.1f} GB/s"
    yield Row(name, f"{ours / 1e9:.1f} GB/s", beside)
