"""Draws one stream's token gaps in runs of `loadgen.py interference`, as SVG."""

from __future__ import annotations

import math
from typing import Any

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 720, 300, 64, 34, 44
COLOURS = ["#0b6bcb", "#c2410c"]
LEAST_MS, MOST_MS = 10, 20_000


def plot(runs: dict[str, Any]) -> str:
    times = [seconds for run in runs.values() for seconds, _ in run["first_stream_gaps"]]
    first, last = math.floor(min(times)), math.ceil(max(times))

    def x(seconds: float) -> int:
        return int(LEFT + (seconds - first) / (last - first) * (WIDTH - LEFT - 16))

    def y(ms: float) -> int:
        share = math.log(min(max(ms, LEAST_MS), MOST_MS) / LEAST_MS, MOST_MS / LEAST_MS)
        return round(HEIGHT - BOTTOM - share * (HEIGHT - BOTTOM - TOP))

    def text(at: tuple[int, int], words: object, anchor: str, colour: str = "#333") -> str:
        place = f'x="{at[0]}" y="{at[1]}" text-anchor="{anchor}"'
        return f'<text {place} fill="{colour}">{words}</text>'

    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for ms, label in [(10, "10 ms"), (100, "100 ms"), (1000, "1 s"), (10_000, "10 s")]:
        parts += [f'<path d="M{LEFT} {y(ms)}H{x(last)}" stroke="#ddd"/>']
        parts += [text((LEFT - 8, y(ms) + 4), label, "end")]
    parts += [text((x(s), HEIGHT - 26), s, "middle") for s in range(first, last + 1)]
    parts += [f'<path d="M{x(0)} {TOP}V{y(LEAST_MS)}" stroke="#888" stroke-dasharray="4"/>']
    parts += [text((WIDTH // 2, HEIGHT - 8), "Seconds since the long prompt was sent", "middle")]
    parts += [text((LEFT, 20), "Gap before each token of one stream in eight", "start")]
    for number, ((name, run), colour) in enumerate(zip(runs.items(), COLOURS, strict=True)):
        dots = "".join(f"M{x(seconds)} {y(ms)}h0" for seconds, ms in run["first_stream_gaps"])
        parts += [f'<path d="{dots}" stroke="{colour}" stroke-width="5" stroke-linecap="round"/>']
        parts += [text((WIDTH - 170 + 70 * number, 20), f"● {name}", "start", colour)]
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
