"""Draws line charts as inline SVG, and bar charts as tables. The page's CSS colours them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

COLOURS = 6
_WIDTH, _HEIGHT = 460, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 14, 10, 40
_MOST_POINTS, _MOST_MARKED = 600, 5


@dataclass(frozen=True)
class Series:
    name: str
    colour: int
    points: Sequence[tuple[float, float]]
    dashed: bool = False


def line_chart(title: str, x_label: str, series: list[Series]) -> str:
    """Returns a figure, or "" if there is nothing to draw."""
    if not (drawn := [each for each in series if each.points]):
        return ""
    x_ticks, y_ticks = (
        _ticks(max(point[axis] for each in drawn for point in each.points)) for axis in (0, 1)
    )

    def x(value: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * value / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * value / y_ticks[-1], 1)

    parts = [
        f'<text x="{x(x_ticks[-1] / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">'
        f"{escape(x_label)}</text>"
    ]
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        label = f"{tick / 1000:g}k" if y_ticks[-1] >= 10_000 and tick else f"{tick:g}"
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{label}</text>')
    parts += [
        f'<text x="{x(t)}" y="{y(0) + 17}" text-anchor="middle">{t:g}</text>' for t in x_ticks
    ]
    for each in drawn:
        points = [*each.points[:: math.ceil(len(each.points) / _MOST_POINTS)], each.points[-1]]
        path = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        style = f"line c{each.colour % COLOURS}" + (" dashed" if each.dashed else "")
        parts.append(
            f'<polyline class="{style}" points="{path}">'
            f"<title>{escape(each.name)}</title></polyline>"
        )
        if len(each.points) <= _MOST_MARKED and not each.dashed:  # one point makes no line
            colour = each.colour % COLOURS
            parts += [
                f'<circle class="point c{colour}" cx="{x(a)}" cy="{y(b)}" r="3"/>'
                for a, b in each.points
            ]
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{''.join(parts)}</svg></figure>"


def bar_chart(title: str, bars: Sequence[tuple[str, float, str]], colour: int) -> str:
    """Each bar has a label, a length from 0 to 1, and its value in words."""
    rows = "".join(
        f'<tr><td>{escape(label)}</td><td><div class="c{colour}" style="width: {length:.1%}"></div>'
        f"</td><td>{escape(value)}</td></tr>"
        for label, length, value in bars
    )
    table = f'<table class="bars">{rows}</table>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{table}</figure>" if bars else ""


def _ticks(highest: float) -> list[float]:
    """Returns round numbers from zero to just past `highest`."""
    highest = highest if highest > 0 else 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if highest / (factor * power) <= 5)
    return [round(n * step, 12) for n in range(math.ceil(round(highest / step, 9)) + 1)]
