"""Plots of each model's damage against its size and its speed, from which a reader can pick a file."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenseam.evaluation.divergence import Divergence
from tokenseam.evaluation.report.axes import Axis, linear_axis, logarithmic_axis
from tokenseam.evaluation.report.score_rows import MeasureRows
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Interval


class Damage(NamedTuple):
    value: float
    interval: Interval | None


class PlotPoint(NamedTuple):
    run: int
    x: float
    damage: Damage


class Plot(NamedTuple):
    x_title: str
    y_title: str
    best_corner: str
    x_axis: Axis
    y_axis: Axis
    points: list[PlotPoint]


def divergence_plots(evaluation: Evaluation, table: dict[int, Divergence]) -> list[Plot]:
    damages = {at: Damage(each.kl_divergence, each.kl_divergence_interval) for at, each in table.items()}
    axis = logarithmic_axis(each.value for each in damages.values())
    return list(_plots(evaluation, {0: Damage(0, None)} | damages, "KL divergence", axis, "bottom"))


def score_plots(evaluation: Evaluation, measure: MeasureRows) -> list[Plot]:
    """Where there is no divergence, the difference in a score stands for the damage."""
    scale = 100 if measure.is_share else 1
    damages = {0: Damage(0, None)}
    for at, row in enumerate(measure.rows):
        if change := row.change:
            interval = change.interval and (change.interval[0] * scale, change.interval[1] * scale)
            damages[at] = Damage(change.difference * scale, interval)
    axis = linear_axis(end for each in damages.values() for end in (each.value, *(each.interval or ())))
    best = {True: "top", False: "bottom", None: ""}[evaluation.runs[0].higher_is_better(measure.measure)]
    title = f"Difference in {measure.name}{', in points' if measure.is_share else ''}"
    return list(_plots(evaluation, damages, title, axis, best))


def _plots(evaluation: Evaluation, damages: dict[int, Damage], title: str, axis: Axis, best: str) -> Iterator[Plot]:
    sizes = [run.size_bytes or 0 for run in evaluation.runs]
    unit, name = (1e9, "GB") if max(sizes) >= 1e9 else (1e6, "MB")
    costs: list[tuple[str, str, Sequence[float | None]]] = [
        (f"size in {name}", "left", [size / unit for size in sizes]),
        ("speed in tokens a second", "right", [run.tokens_per_second for run in evaluation.runs]),
    ]
    for x_title, side, values in costs:
        points = [
            PlotPoint(at, x, each) for at, each in damages.items() if (x := values[at]) and math.isfinite(each.value)
        ]
        if len({point.x for point in points}) > 1:
            yield Plot(
                x_title, title, best and f"{best} {side}", linear_axis(point.x for point in points), axis, points
            )
