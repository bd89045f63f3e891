"""The geometry of a line chart, in the coordinates of its SVG."""

import math
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 52, 308, 10, 140
# Positive values that span more than this ratio get a logarithmic axis.
LOG_SCALE_RATIO = 30

Point = tuple[float, float]


@dataclass
class Chart:
    """`lines` are in SVG coordinates; `y_ticks` and `x_ticks` pair a coordinate with its label."""

    title: str
    lines: dict[str, list[Point]]
    last_values: dict[str, float]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool
    non_finite: int


def line_chart(title: str, series: dict[str, list[Point]]) -> Chart:
    """A chart of one or more series of (step, value). Values that are not finite are counted, not drawn."""
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items()}
    values = [value for points in finite.values() for _, value in points]
    low, high = min(values, default=0.0), max(values, default=0.0)
    last_step = max(step for points in series.values() for step, _ in points) or 1
    is_logarithmic = title.endswith("loss") and low > 0 and high / low > LOG_SCALE_RATIO
    scale = math.log if is_logarithmic else float

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        share = (scale(value) - scale(low)) / (scale(high) - scale(low)) if high > low else 0.5
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    middle = math.sqrt(low * high) if is_logarithmic else (low + high) / 2
    return Chart(
        title=title,
        lines={name: [(x(step), y(value)) for step, value in points] for name, points in finite.items()},
        last_values={name: points[-1][1] for name, points in series.items()},
        x_ticks=[(x(step), f"{step:,}") for step in sorted({0, last_step // 2, last_step})],
        y_ticks=[(y(value), f"{value:.3g}") for value in sorted({low, middle, high})],
        is_logarithmic=is_logarithmic,
        non_finite=sum(map(len, series.values())) - len(values),
    )
