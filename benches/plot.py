"""A result as SVG: speedup against size, on logarithmic axes. It needs no package, so it works with no network."""

import math
from collections.abc import Mapping
from html import escape

from figures import size_name
from host import COLLECTIVES
from peers import MPIS
from results import Result, Series

WIDTH, HEIGHT = 760, 340
LEFT, RIGHT, TOP, BOTTOM = 50, 570, 40, 295
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"


def plots(result: Result) -> dict[str, str]:
    """Each picture by its file's name."""
    series = {name: it for name, it in result.series.items() if len(it) > 1}
    groups = {result.part: ("All-reduce", {name: it for name, it in series.items() if "against" not in name})}
    if result.part == "host":
        groups = {
            "host": ("All-reduce of 2 ranks", {name: series[name] for name in MPIS.values() if name in series}),
            "collectives": ("The fastest MPI", {name: series[name] for name in COLLECTIVES[1:] if name in series}),
        }
    elif result.part == "pytorch":
        groups = {"pytorch": ("All-reduce", {name: it for name, it in series.items() if name.startswith("Gloo")})}
    return {f"{name}.svg": draw(f"{title}, on {result.machine}", it) for name, (title, it) in groups.items() if it}


def draw(title: str, lines: Mapping[str, Series]) -> str:
    points = [point for series in lines.values() for point in series]
    sizes = sorted({point.size for point in points})
    lowest = min(math.floor(math.log2(min(point.speedup for point in points))), 0)
    highest = max(math.ceil(math.log2(max(point.speedup for point in points))), 1)

    def x(size: int) -> int:
        return round(LEFT + (RIGHT - LEFT) * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0]))

    def y(speedup: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * (math.log2(speedup) - lowest) / (highest - lowest))

    def text(x: int, y: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    shapes = ['<rect width="100%" height="100%" fill="white"/>', text(LEFT, 22, title)]
    for speedup in (2.0**power for power in range(lowest, highest + 1)):
        shapes.append(f'<path d="M{LEFT} {y(speedup)}H{RIGHT}" stroke="{"black" if speedup == 1 else "#ddd"}"/>')
        shapes.append(text(LEFT - 6, y(speedup) + 4, f"{speedup:g}x", "end"))
    # Of two labels that would touch, the first stays.
    labelled = [
        size for size, before in zip(sizes, [0, *sizes], strict=False) if not before or x(size) - x(before) > 30
    ]
    shapes += [text(x(size), BOTTOM + 16, size_name(size), "middle") for size in labelled]
    shapes.append(text((LEFT + RIGHT) // 2, BOTTOM + 36, "The peer's time over oxccl's, by bytes", "middle"))
    for index, (name, series) in enumerate(lines.items()):
        dashes = ' stroke-dasharray="5 3"' * (index >= len(COLOURS))
        style = f'fill="none" stroke-width="2" stroke="{COLOURS[index % len(COLOURS)]}"{dashes}'
        course, legend = " ".join(f"{x(point.size)},{y(point.speedup)}" for point in series), TOP + 20 * index
        shapes += [f'<path d="M{course} M{RIGHT + 16} {legend}h20" {style}/>', text(RIGHT + 42, legend + 4, name)]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'{opening} font-size="12">', *shapes, "</svg>\n"])
