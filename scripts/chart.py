"""Draws docs/benchmarks.svg from the tables of docs/benchmarks.md.

With `--check`, it only fails if the chart is out of date.
"""

import math
import re
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
# | Work | ctxpool | Peer: figure | Speed |. A row with no work is a weaker peer's, and is left out.
ROW = re.compile(r"^\| ([^|]+) \|[^|]+\| ([^|:]+): [^|]+\| ([\d.]+)× \|", re.M)
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
LEFT, WIDTH, TOP, PITCH = 560, 400, 56, 20


@dataclass
class Bar:
    label: str
    speed: float


def read_bars(page: str) -> list[Bar]:
    return [
        Bar(f"{work}, against {peer}".replace("`", ""), float(speed))
        for work, peer, speed in ROW.findall(page)
    ]


def place(speed: float) -> int:
    shown = min(max(speed, TICKS[0]), TICKS[-1])
    return round(LEFT + WIDTH * math.log(shown / TICKS[0], TICKS[-1] / TICKS[0]))


def text(x: int, y: int, anchor: str, words: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: list[Bar]) -> str:
    width, height = LEFT + WIDTH + 60, TOP + PITCH * len(bars) + 8
    title = "ctxpool's speed as a multiple of the fastest peer's. Orange is slower."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}"',
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>',
        text(width // 2, 20, "middle", title),
    ]
    for tick in TICKS:
        parts.append(f'<path d="M{place(tick)} {TOP - 4}V{height - 8}" stroke="#ddd"/>')
        parts.append(text(place(tick), TOP - 10, "middle", f"{tick}×"))
    for row, bar in enumerate(bars):
        y, colour = TOP + PITCH * row + 8, "#e8862a" if bar.speed < 1 else "#3b7dd8"
        parts += [
            text(LEFT - 8, y + 4, "end", bar.label),
            f'<path d="M{place(1)} {y}H{place(bar.speed)}" stroke="{colour}" stroke-width="12"/>',
            text(place(max(1, bar.speed)) + 6, y + 4, "start", f"{bar.speed:.3g}×"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    bars = read_bars((DOCS / "benchmarks.md").read_text("utf-8"))
    if not bars:
        sys.exit("docs/benchmarks.md has no row with a peer and a speed")
    chart = DOCS / "benchmarks.svg"
    if sys.argv[1:] != ["--check"]:
        chart.write_text(draw(bars), "utf-8")
    elif chart.read_text("utf-8") != draw(bars):
        sys.exit("docs/benchmarks.svg is out of date: run python3 scripts/chart.py")


if __name__ == "__main__":
    main()
