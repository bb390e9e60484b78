"""The plots of a run."""

from collections import defaultdict

import pandas as pd
from matplotlib.axes import Axes

from derand_torch.app.outcome import Outcome
from derand_torch.app.report import task_plots
from derand_torch.app.report.canvas import BLUE, GREY, ORANGE, png, short, style, tile

_OWN_PLOTS = {
    "roc_matching": task_plots.roc,
    "histogram_matching": task_plots.histogram,
    "gmean": task_plots.classes,
}
_SPLIT_COLOURS = {"train": GREY, "val": ORANGE, "test": BLUE}


def draw_all(outcome: Outcome) -> dict[str, list[bytes]]:
    """The panels of each plot that this run has the figures for, by name."""
    plots = [_OWN_PLOTS.get(outcome.task.name, task_plots.rates)]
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
