"""Draws the application's latency over time, as SVG."""

import math
from collections.abc import Mapping, Sequence

WIDTH, HEIGHT = 760, 330
LEFT, RIGHT, TOP, BOTTOM = 64, 20, 64, 44
COLOURS = ("#c2410c", "#1d4ed8")
STEP = 0.1
TITLE = "The application's slowest transaction in each tenth of a second"
STYLE = 'font-family="sans-serif" font-size="12" fill="#374151"'
DECADES = ("1 ms", "10 ms", "100 ms", "1 s", "10 s")


def latency(series: Mapping[str, Sequence[tuple[float, float]]], seconds: int) -> str:
    """Each series is (seconds since the work began, milliseconds) for every transaction."""
    first, last = -3, seconds

    def x(at: float) -> float:
        return round(LEFT + (at - first) / (last - first) * (WIDTH - LEFT - RIGHT), 1)

    def y(milliseconds: float) -> float:
        height = (math.log10(max(milliseconds, 0.5)) + 0.3) / 4.3
        return round(HEIGHT - BOTTOM - height * (HEIGHT - TOP - BOTTOM), 1)

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="#fff"/>',
        f'<text x="{LEFT}" y="24" font-size="15" font-weight="600">{TITLE}</text>',
        f'<text x="{x((first + last) / 2)}" y="{HEIGHT - 8}" text-anchor="middle">seconds since the work began</text>',
    ]
    for power, label in enumerate(DECADES):
        parts.append(f'<path d="M{LEFT} {y(10**power)}H{WIDTH - RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(10**power) + 4}" text-anchor="end">{label}</text>')
    parts += [
        f'<text x="{x(at)}" y="{HEIGHT - BOTTOM + 16}" text-anchor="middle">{at}</text>'
        for at in range(last + 1)
    ]
    for place, (name, updates) in enumerate(series.items()):
        worst: dict[int, float] = {}
        for at, milliseconds in updates:
            if first <= at < last:
                step = math.floor(at / STEP)
                worst[step] = max(worst.get(step, 0), milliseconds)
        points = " ".join(f"{x((step + 0.5) * STEP)},{y(worst[step])}" for step in sorted(worst))
        colour, label = COLOURS[place], name
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(
            f'<text x="{LEFT + 230 * place}" y="46" fill="{colour}" font-weight="600">{label}</text>'
        )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {STYLE}>'
    return "\n".join([head, *parts, "</svg>\n"])
