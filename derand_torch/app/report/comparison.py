"""Runs that differ only in their seed, averaged."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from mlflow.entities import Run

from derand_torch.app.report.canvas import GREY, panels, png, short, style
from derand_torch.errors import DerandError

_PROBLEM = ["dataset", "task", "objective"]  # figures are comparable only where these tags agree
_FIGURES = ["objective", "violation", "disparity", "drift", "orderliness"]
_INCIDENTAL = {
    *("dataset", "task", "seed", "strategy.seed"),
    *("out", "overwrite", "cache", "checkpoint_seconds", "fail_on"),
}
_MARKERS = "osD^v"
_MOST_NAMED = 20


class Groups:
    """`summary` has a line for each problem and each combination of the `settings` that differ.

    Of `runs` with the same settings and seed only the first counts, since a repeat would shrink the spread.
    """

    def __init__(self, runs: list[Run], split: str) -> None:
        runs = [run for run in runs if f"{split}/objective" in run.data.metrics]
        if not runs:
            raise DerandError(f"None of these runs has {split} rows. Choose another --split.")
        params = pd.DataFrame([run.data.params for run in runs]).fillna("")
        self.split = split
        self.settings = _differing(params)
        tags = pd.DataFrame([run.data.tags for run in runs])
        figures = [
            {name: run.data.metrics.get(f"{split}/{name}", math.nan) for name in _FIGURES} for run in runs
        ]
        keys = [*_PROBLEM, *self.settings]
        parts = [tags[_PROBLEM], params[[*self.settings, "seed"]], pd.DataFrame(figures).add_suffix(" value")]
        self.runs = pd.concat(parts, axis=1).drop_duplicates([*keys, "seed"])
        columns = {"seeds": ("seed", "size")} | {
            f"{name}_{statistic}": (f"{name} value", statistic)
            for name in _FIGURES
            for statistic in ("mean", "std")
        }
        self.summary = self.runs.groupby(keys).agg(**columns).reset_index().sort_values(keys, key=_naturally)

    def by_problem(self) -> Iterator[tuple[Any, pd.DataFrame]]:
        yield from self.summary.groupby(_PROBLEM, sort=False)

    def tables(self, sweep: str | None) -> str:
        counted = f"{len(self.runs)} finished run{'s' * (len(self.runs) > 1)}"
        lines = [
            f"{f'Sweep {sweep}: ' if sweep else ''}{counted}, on the {self.split} rows",
            "Mean ± standard deviation over seeds. A violation of zero or less is met.",
        ]
        for (dataset, task, objective), summary in self.by_problem():
            lines += ["", f"{dataset}, {task}: {objective}", self._table(summary)]
        return "\n".join(lines)

    def _table(self, summary: pd.DataFrame) -> str:
        table = summary[[*self._named(summary), "seeds"]].copy()
        for name in (name for name in _FIGURES if summary[f"{name}_mean"].notna().any()):
            table[name] = list(map(_spread, summary[f"{name}_mean"], summary[f"{name}_std"]))
        columns = [[name, *map(str, cells)] for name, cells in table.items()]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))

    def plot(self, summary: pd.DataFrame) -> bytes:
        """Objective against violation or, where there are no constraints to violate, against drift."""
        across = (
            "violation" if summary["violation_mean"].any() or summary["disparity_mean"].any() else "drift"
        )
        named = self._named(summary)
        (dataset, task, objective) = summary[_PROBLEM].iloc[0]
        with style():
            (axes,) = panels(1, 5.0, right=3.4)
            legend = []
            for index, line in enumerate(summary.to_dict("records")):
                x, y, x_spread, y_spread = (
                    line[f"{n}_{s}"] for s in ("mean", "std") for n in (across, "objective")
                )
                colour = f"C{index % 10}"
                marker = _MARKERS[index // 10 % len(_MARKERS)]
                axes.errorbar(x, y, y_spread, x_spread, color=colour, linewidth=1, alpha=0.6)
                label = ", ".join(f"{n}={line[n]}" if "." in n else line[n] for n in named if line[n])
                legend.append((axes.plot(x, y, marker, color=colour, markersize=7)[0], short(label, 40)))
            axes.axvline(0, color=GREY, linestyle=":")
            axes.set(xlabel=f"{across} on the {self.split} rows", ylabel=short(objective, 52))
            axes.set_title(f"{short(dataset)}, {task}: mean and standard deviation over seeds")
            if len(legend) <= _MOST_NAMED:
                axes.legend(
                    *zip(*legend, strict=True), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
                )
            return png(axes)

    def _named(self, summary: pd.DataFrame) -> list[str]:
        return [name for name in self.settings if name == "strategy" or summary[name].nunique() > 1]


def _differing(params: pd.DataFrame) -> list[str]:
    """The strategy, and the other settings that vary. `model.lr` is left out if `model` alone explains it."""

    def varies(name: str) -> bool:
        group, dot, _ = name.partition(".")
        within = params.groupby(group)[name] if dot and group in params else params[[name]]
        return within.nunique().max() > 1

    others = sorted(set(params.columns) - _INCIDENTAL - {"strategy"})
    return ["strategy", *filter(varies, others)]


def _naturally(column: pd.Series) -> pd.Series:
    """Params are text, in which 128 would come before 16."""
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers if (numbers.notna() | (column == "")).all() else column


def _spread(mean: float, deviation: float) -> str:
    if math.isnan(mean):
        return ""
    return f"{mean: z.4f}" + ("" if math.isnan(deviation) else f" ± {deviation:.4f}")
