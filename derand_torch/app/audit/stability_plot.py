"""The plot of drift over an audit's periods."""

import numpy as np
from matplotlib.figure import Figure

from derand_torch.app.audit.periods_plot import name_periods
from derand_torch.app.audit.stability import LARGE, NOTABLE, Stability
from derand_torch.app.output.canvas import DPI, GREY, png, short, style
from derand_torch.saving.profile import SCORE

_MOST_INPUTS = 5
_MARKERS = "osD^vP"


def plot(stability: Stability) -> bytes:
    """The score, and the inputs that drift most."""
    table = stability.table
    periods = list(dict.fromkeys(table["period"]))
    peaks = table.groupby("name")["psi"].max().sort_values(ascending=False)
    names = [SCORE] * (SCORE in peaks) + list(peaks.drop(SCORE, errors="ignore").index[:_MOST_INPUTS])
    with style():
        axes = Figure((9.0, 4.4), DPI).subplots(
            gridspec_kw={"left": 0.1, "right": 0.98, "top": 0.85, "bottom": 0.22}
        )
        legend = []
        for name, marker in zip(names, _MARKERS, strict=False):
            look = {"color": "black", "linewidth": 2.2, "zorder": 3} if name == SCORE else {"linewidth": 1.2}
            (line,) = axes.plot(table["psi"][table["name"] == name].to_numpy(), marker=marker, **look)
            legend.append((line, short(name, 18)))
        for height, word in ((NOTABLE, "notable"), (LARGE, "large")):
            axes.axhline(height, color=GREY, linestyle="--", linewidth=1)
            axes.annotate(word, (0.005, height), xycoords=("axes fraction", "data"), va="bottom", color=GREY)
        axes.set_title(short(f"Drift from {stability.reference}", 90), loc="left")
        axes.set(ylabel="population stability index", ylim=(0, 1.12 * max(LARGE, peaks.max())))
        # By the root, so that one large shift does not flatten the others.
        axes.set_yscale("function", functions=(lambda index: np.abs(index) ** 0.5, np.square))
        name_periods(axes, periods, stability.column)
        return png(axes, legend)
