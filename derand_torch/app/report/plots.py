"""The plots of a run."""

from collections import defaultdict

import pandas as pd
from matplotlib.axes import Axes

from derand_torch.app.outcome import Outcome
from derand_torch.app.report import task_plots
from derand_torch.app.report.canvas import BLUE, GREY, ORANGE, panels, png, short, style

_OWN_PLOTS = {
    "roc_matching": task_plots.roc,
    "histogram_matching": task_plots.histogram,
    "gmean": task_plots.classes,
}


def draw_all(outcome: Outcome) -> dict[str, bytes]:
    """The images that this run has the figures for, by name."""
    plots = [_OWN_PLOTS.get(outcome.task.name, task_plots.rates), orderliness]
    plots += [training] if len(outcome.history) > 1 else []
    plots += [frontier] if len(outcome.frontier) and outcome.compiled.problem.constraints else []
    with style():
        return {plot.__name__: plot(outcome) for plot in plots}


def training(outcome: Outcome) -> bytes:
    history = pd.DataFrame(outcome.history)
    labels = {"objective": short(outcome.objective_name, 26)}
    labels |= {"violation": "violation"} if outcome.compiled.problem.constraints else {}
    row = panels(len(labels), 3.0)
    mixture = outcome.figures("stochastic", "train")
    for axes, (figure, label) in zip(row, labels.items(), strict=True):
        (snapshots,) = axes.plot(history["step"], history[f"snapshot/{figure}"], color=BLUE, linewidth=1)
        level = axes.plot(history["step"].iloc[[0, -1]], [getattr(mixture, figure)] * 2, "--", color=ORANGE)
        axes.set(xlabel="step", ylabel=label)
    return png(
        row[0], [(snapshots, "each snapshot, on the training rows"), (level[0], "the stochastic model")]
    )


def orderliness(outcome: Outcome) -> bytes:
    results = outcome.results
    names = defaultdict(list)
    for row in results[(results["split"] == "test") & results["method"].isin(outcome.models)].itertuples():
        names[row.orderliness, row.drift].append(row.method)
    (axes,) = panels(1, right=0.4)
    top = 1.2 * max(0.001, *(drift for _, drift in names))
    for point, methods in names.items():
        axes.plot(*point, "o", color=BLUE if outcome.chosen in methods else GREY, markersize=7)
    _name_points(axes, {point: " = ".join(methods) for point, methods in names.items()}, top)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.04 * top, top), ylabel="drift on the test rows")
    axes.set_xlabel("orderliness: share of rows whose nearest neighbour gets the same member")
    axes.set_title("The best strategies lie low and to the right")
    return png(axes)


def frontier(outcome: Outcome) -> bytes:
    (axes,) = panels(1)
    legend = []
    for split, look in (("train", GREY), ("val", ORANGE), ("test", BLUE)):
        if split not in outcome.rows:
            continue
        points = outcome.frontier[outcome.frontier["split"] == split]
        legend.append((axes.plot(points["slack"], points["objective"], "o-", color=look)[0], split))
    legend.append((axes.axvline(outcome.task.slack, color="black", linestyle=":"), "this run"))
    axes.set(xlabel="slack", ylabel=short(outcome.objective_name, 26))
    return png(axes, legend)


def _name_points(axes: Axes, names: dict[tuple[float, float], str], top: float) -> None:
    """Each name goes beside its point, and moves up until it is clear of the names before it."""
    taken: list[tuple[float, float, float]] = []
    for (x, y), name in sorted(names.items(), key=lambda item: item[0][::-1]):
        width = 0.0105 * len(name)
        height = y
        start = x + 0.025 if x + width < 0.97 else x - 0.025 - width
        for left, right, level in sorted(taken, key=lambda box: box[2]):
            if start < right and left < start + width and abs(height - level) < 0.075 * top:
                height = level + 0.075 * top
        taken.append((start, start + width, height))
        anchor, side = (start, "left") if start > x else (start + width, "right")
        axes.plot([x, anchor], [y, height], color=GREY, linewidth=0.6, zorder=1)
        axes.text(anchor, height, f" {name} ", ha=side, va="center")
