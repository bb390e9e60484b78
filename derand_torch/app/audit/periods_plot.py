"""The plot of an audit over time."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from derand_torch.app.audit.periods import Periods
from derand_torch.app.output.canvas import BLUE, DPI, GREY, ORANGE, png, short, style
from derand_torch.guarantees.verdicts import Check, Interval

_MOST_PANELS = 6
_MOST_TICKS = 12
_RED = "#c0262d"

# In inches.
_WIDTH = 9.0
_PANEL = 2.0
_TOP = 0.75
_BOTTOM = 0.95


def plot(periods: Periods) -> bytes:
    """A panel for each constraint and for the objective. Of many, those that fail somewhere come first."""
    series = periods.shown()
    if series[_MOST_PANELS:]:
        series = sorted(series, key=lambda figures: not any(map(_fails, figures)))[:_MOST_PANELS]
    height = _PANEL * len(series) + _TOP + _BOTTOM
    margins = {
        "left": 0.1,
        "right": 0.98,
        "top": 1 - _TOP / height,
        "bottom": _BOTTOM / height,
        "hspace": 0.3,
    }
    with style():
        panels = Figure((_WIDTH, height), DPI).subplots(
            len(series), sharex=True, squeeze=False, gridspec_kw=margins
        )[:, 0]
        legend: dict[str, Artist] = {}
        for axes, figures in zip(panels, series, strict=True):
            legend |= _draw(axes, figures)
        name_periods(panels[-1], list(periods.statements), periods.column)
        return png(panels[0], [(artist, label) for label, artist in legend.items()])


def name_periods(axes: Axes, names: list[str], column: str) -> None:
    ticks = range(0, len(names), -(-len(names) // _MOST_TICKS))
    axes.set_xticks(ticks, [short(names[tick], 12) for tick in ticks], rotation=30, ha="right")
    axes.set(xlabel=short(column), xlim=(-0.5, len(names) - 0.5))


def _draw(axes: Axes, figures: list[Interval]) -> dict[str, Artist]:
    def numbers(name: str) -> np.ndarray:
        return np.array([getattr(figure, name) for figure in figures], float)

    places = np.arange(len(figures))
    value = numbers("value")
    measured = ~np.isnan(value)
    low, high = (numbers(end)[measured] for end in ("low", "high"))
    drawn: dict[str, Artist] = {
        "measured": axes.plot(places, value, "o-", color=BLUE, linewidth=1, zorder=3)[0],
        "interval": axes.vlines(places[measured], low, high, color=BLUE, alpha=0.25, linewidth=4),
    }
    if isinstance(first := figures[0], Check):
        label = f"proven at {100 * first.confidence:g}%"
        drawn[label] = axes.plot(
            places, numbers("proven"), "_", color=ORANGE, markersize=12, markeredgewidth=2
        )[0]
        drawn["limit"] = axes.axhline(first.limit, color=GREY, linestyle="--")
    if any(failing := [_fails(figure) for figure in figures]):
        drawn["fails"] = axes.plot(places[failing], value[failing], "X", color=_RED, markersize=9, zorder=4)[
            0
        ]
    axes.set_title(short(first.name, 90), loc="left")
    axes.grid(True, axis="y")
    return drawn


def _fails(figure: Interval) -> bool:
    return isinstance(figure, Check) and figure.is_broken
