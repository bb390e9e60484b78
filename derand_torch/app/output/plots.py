"""The plots of a run. All are drawn from its counts, so their cost does not grow with the rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from derand_torch.app.output.canvas import BLUE, GREY, ORANGE, panels, png, short, style, tile
from derand_torch.app.output.verdict import words_of
from derand_torch.app.run.outcome import Outcome
from derand_torch.rates.expressions import Basic

_MOST_RATES = 20
_MOST_LABELS = 16
# The page names the group, since a browser has fonts for every script and Matplotlib has not.
_SIDES = [("everyone", False, BLUE), ("the group", True, ORANGE)]
_SPLIT_COLOURS = {"train": GREY, "val": ORANGE, "test": BLUE}


def draw_all(outcome: Outcome) -> dict[str, list[bytes]]:
    """The panels of each plot that this run has the figures for, by name."""
    by_task = {"roc_matching": roc, "histogram_matching": histogram, "gmean": classes}
    plots = [by_task.get(outcome.task.name, rates)]
    plots += [orderliness] if len(_by_point(outcome)) > 1 else []
    plots += [training] if len(outcome.history) > 1 else []
    plots += [frontier] if len(outcome.frontier) and outcome.compiled.problem.constraints else []
    with style():
        return {plot.__name__: plot(outcome) for plot in plots}


def training(outcome: Outcome) -> list[bytes]:
    history = pd.DataFrame(outcome.history)
    titles = {"objective": short(outcome.objective_name)}
    titles |= {"violation": "violation"} if outcome.compiled.problem.constraints else {}
    mixture = outcome.figures("stochastic", "train")
    images = []
    for figure, title in titles.items():
        axes = tile(title)
        (snapshots,) = axes.plot(history["step"], history[f"snapshot/{figure}"], color=BLUE, linewidth=1)
        (level,) = axes.plot(
            history["step"].iloc[[0, -1]], [getattr(mixture, figure)] * 2, "--", color=ORANGE
        )
        axes.set_xlabel("step")
        images.append(png(axes, [(snapshots, "snapshots"), (level, "stochastic model")]))
    return images


def orderliness(outcome: Outcome) -> list[bytes]:
    names = _by_point(outcome)
    axes = tile()
    axes.set_position((0.19, 0.15, 0.77, 0.82))
    top = 1.2 * max(0.001, *(drift for _, drift in names))
    for point, methods in names.items():
        axes.plot(*point, "o", color=BLUE if outcome.chosen in methods else GREY, markersize=6)
    _name_points(axes, {point: short(" = ".join(methods), 20) for point, methods in names.items()}, top)
    axes.set(
        xlim=(-0.03, 1.03), ylim=(-0.04 * top, top), xlabel="orderliness", ylabel="drift on the test rows"
    )
    return [png(axes)]


def frontier(outcome: Outcome) -> list[bytes]:
    axes = tile(short(outcome.objective_name))
    legend = []
    for split in outcome.rows:
        points = outcome.frontier[outcome.frontier["split"] == split]
        (line,) = axes.plot(points["slack"], points["objective"], "o-", color=_SPLIT_COLOURS[split])
        legend.append((line, split))
    axes.axvline(outcome.task.slack, color="black", linestyle=":")
    axes.set_xlabel("slack (dotted: this run's)")
    return [png(axes, legend)]


def _by_point(outcome: Outcome) -> dict[tuple[float, float], list[str]]:
    """The strategies at each orderliness and drift."""
    results = outcome.results
    names = defaultdict(list)
    for row in results[(results["split"] == "test") & results["method"].isin(outcome.models)].itertuples():
        names[row.orderliness, row.drift].append(row.method)
    return names


def _name_points(axes: Axes, names: dict[tuple[float, float], str], top: float) -> None:
    """Each name goes beside its point, and moves up until it is clear of the names before it."""
    taken: list[tuple[float, float, float]] = []
    for (x, y), name in sorted(names.items(), key=lambda item: item[0][::-1]):
        width = 0.026 * (len(name) + 1)
        height = y
        start = x + 0.025 if x + width < 0.97 else x - 0.025 - width
        for left, right, level in sorted(taken, key=lambda box: box[2]):
            if start < right and left < start + width and abs(height - level) < 0.065 * top:
                height = level + 0.065 * top
        taken.append((start, start + width, height))
        anchor, side = (start, "left") if start > x else (start + width, "right")
        axes.plot([x, anchor], [y, height], color=GREY, linewidth=0.6, zorder=1)
        axes.text(anchor, height, f" {name} ", ha=side, va="center")


def rates_of(outcome: Outcome, method: str, split: str = "test") -> dict[Basic, float]:
    return dict(zip(outcome.compiled.rates, outcome.figures(method, split).rates.tolist(), strict=True))


def kinds_of(outcome: Outcome) -> list[list[int]]:
    """The positions of the problem's rates, gathered where they differ only in their group."""
    kinds = defaultdict(list)
    for index, rate in enumerate(outcome.compiled.rates):
        kinds[str(replace(rate, where=()))].append(index)
    return list(kinds.values())


def roc(outcome: Outcome) -> list[bytes]:
    row = []
    legend = {}
    for title, (method, split) in _before_and_after(outcome).items():
        row.append(axes := tile(title))
        rates = rates_of(outcome, method, split)
        for name, of_group, colour in _SIDES:
            own = {(r.definition.name, r.head): v for r, v in rates.items() if bool(r.where) == of_group}
            points = sorted((own["fpr", head], tpr) for (kind, head), tpr in own.items() if kind == "tpr")
            legend[name] = axes.plot(*np.transpose(points), "s--" if of_group else "o-", color=colour)[0]
        axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    return _on_one_scale(row, legend)


def histogram(outcome: Outcome) -> list[bytes]:
    row = []
    target = outcome.dataset.schema.target
    legend: dict[str, Artist] = {}
    for title, (method, split) in _before_and_after(outcome).items():
        row.append(axes := tile(title))
        shares = {r: v for r, v in rates_of(outcome, method, split).items() if r.definition.name == "share"}
        for name, of_group, colour in _SIDES:
            bins = sorted((*r.arguments, v) for r, v in shares.items() if bool(r.where) == of_group)
            starts, ends, heights = np.array(bins, float).T
            edges = target.low + np.append(starts, ends[-1]) * (target.high - target.low)
            look: Any = {"linewidth": 1.8} if of_group else {"fill": True, "alpha": 0.35}
            legend[name] = axes.stairs(np.nan_to_num(heights), edges, color=colour, **look)
        axes.set(xlabel="predicted value", ylabel="share of rows")
    return _on_one_scale(row, legend)


def classes(outcome: Outcome) -> list[bytes]:
    (axes,) = panels(1)
    names = list(map(words_of(outcome).class_name, outcome.dataset.schema.classes))
    legend = []
    places = np.arange(len(names))
    for shift, (method, colour) in enumerate(_three_models(outcome), -1):
        accuracies = outcome.figures(method, "test").rates[outcome.compiled.class_rates].nan_to_num().numpy()
        # One outline with gaps draws far faster than a bar for each class.
        edges = (places[:, None] + 0.27 * (shift + np.array([-0.5, 0.5]))).ravel()
        heights = np.c_[accuracies, np.zeros(len(names))].ravel()[:-1]
        legend.append((axes.stairs(heights, edges, fill=True, color=colour), method))
    stride = -(-len(names) // _MOST_LABELS)
    shown = names[::stride]
    axes.set_xticks(places[::stride], [short(name, 110 // len(shown)) for name in shown])
    axes.set(xlabel=short(outcome.dataset.schema.target.column), ylabel="accuracy on the class's test rows")
    axes.grid(False, axis="x")
    return [png(axes, legend)]


def rates(outcome: Outcome) -> list[bytes]:
    intervals = outcome.certificate.strategies[outcome.chosen].rates
    kinds = kinds_of(outcome)[: _MOST_RATES // 2]
    if sum(map(len, kinds)) > _MOST_RATES:  # the ends of each kind are what sets its gap
        ends = _MOST_RATES // len(kinds) // 2
        ranked = (sorted(kind, key=lambda index: intervals[index].value or 0) for kind in kinds)
        kinds = [kind if len(kind) <= 2 * ends else kind[:ends] + kind[-ends:] for kind in ranked]
    shown = [index for kind in kinds for index in kind]
    places = np.arange(len(shown)) + 0.6 * np.repeat(np.arange(len(kinds)), [len(kind) for kind in kinds])
    labels = [short(intervals[index].name, 44) for index in shown]
    (axes,) = panels(1, 1.7 + 0.24 * places[-1], left=0.4 + 0.078 * max(map(len, labels)))
    low, high = np.array([(intervals[index].low, intervals[index].high) for index in shown], float).T
    bars = axes.hlines(places, low, high, color=BLUE, alpha=0.25, linewidth=7)
    legend: list[tuple[Artist, str]] = []
    for (method, colour), marker in zip(_three_models(outcome), "x|o", strict=True):
        values = outcome.figures(method, "test").rates[shown].numpy()
        size = 13 if marker == "|" else 5.5
        legend.append((axes.plot(values, places, marker, color=colour, ms=size, mew=1.6)[0], method))
    axes.set_yticks(places, labels)
    some = (
        f" ({len(shown)} of {len(intervals)}: the lowest and highest)" if len(shown) < len(intervals) else ""
    )
    axes.set(ylim=(places[-1] + 0.7, -0.7), xlabel=f"rate on the test rows{some}")
    return [png(axes, [*legend, (bars, f"{outcome.certificate.confidence:.0%} interval")])]


def _on_one_scale(row: list[Axes], legend: Mapping[str, Artist]) -> list[bytes]:
    for axes in row[1:]:
        axes.sharex(row[0])
        axes.sharey(row[0])
    row[0].autoscale()
    return [png(axes, [(artist, name) for name, artist in legend.items()]) for axes in row]


def _before_and_after(outcome: Outcome) -> dict[str, tuple[str, str]]:
    return {
        "before, on the test rows": ("unconstrained", "test"),
        "after, on the training rows": (outcome.chosen, "train"),
        "after, on the test rows": (outcome.chosen, "test"),
    }


def _three_models(outcome: Outcome) -> list[tuple[str, str]]:
    return [("unconstrained", GREY), ("stochastic", ORANGE), (outcome.chosen, BLUE)]
