"""Finished runs, read back from MLflow and averaged over their seeds."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
from mlflow.entities import Run

from derand_torch.app.output.canvas import GREY, panels, png, short, style
from derand_torch.app.tracking.store import connect, reaching
from derand_torch.errors import DerandError, nearest

_PROBLEM = ["dataset", "task", "objective"]  # figures are comparable only where these tags agree
_FIGURES = ["objective", "violation", "disparity", "drift", "orderliness"]
_INCIDENTAL = {
    *("dataset", "task", "seed", "strategy.seed"),
    *("out", "overwrite", "cache", "checkpoint_seconds", "fail_on"),
}
_MARKERS = "osD^v"
_MOST_NAMED = 20
_PAGE = 500
_OURS = "attributes.status = 'FINISHED' AND tags.objective LIKE '%'"  # the store may hold other runs too
_NEWEST_FIRST = ["attributes.start_time DESC"]
_CONSEQUENCE = "Nothing was compared."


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


class Store:
    def __init__(self, experiment: str | None) -> None:
        with reaching(_CONSEQUENCE):
            self._client = connect()
            known = {each.name: each.experiment_id for each in _pages(self._client.search_experiments)}
        if experiment is not None and experiment not in known:
            raise DerandError(f"There is no experiment {experiment!r}. {nearest(experiment, known)}")
        self._experiments = list(known.values()) if experiment is None else [known[experiment]]

    def latest_sweep(self) -> str | None:
        return next((run.data.tags["sweep"] for run in self._search(" AND tags.sweep LIKE '%'", 1)), None)

    def finished(self, sweep: str | None) -> list[Run]:
        """The runs of one sweep, or all. The newest come first."""
        if sweep is None:
            if runs := list(self._search("")):
                return runs
            raise DerandError("No run has finished yet. Run `derand train` first.")
        if "'" not in sweep and (runs := list(self._search(f" AND tags.sweep = '{sweep}'"))):
            return runs
        known = dict.fromkeys(run.data.tags["sweep"] for run in self._search(" AND tags.sweep LIKE '%'"))
        hint = nearest(sweep, known) or "Start one with `derand train -m seed=0,1,2`."
        raise DerandError(f"No finished run is in the sweep {sweep!r}. {hint}")

    def _search(self, conditions: str, page: int | None = None) -> Iterator[Run]:
        search = partial(
            self._client.search_runs, self._experiments, _OURS + conditions, order_by=_NEWEST_FIRST
        )
        with reaching(_CONSEQUENCE):
            yield from _pages(partial(search, max_results=page or _PAGE))


def matching(runs: list[Run], settings: dict[str, str]) -> list[Run]:
    for key, value in settings.items():
        values = dict.fromkeys(run.data.params[key] for run in runs if key in run.data.params)
        if not values:
            keys = sorted({name for run in runs for name in run.data.params})
            raise DerandError(f"These runs have no setting {key!r}. {nearest(key, keys)}")
        if value not in values:
            raise DerandError(
                f"None of these runs has {key}={value}; --all looks at every run. {nearest(value, values)}"
            )
        runs = [run for run in runs if run.data.params.get(key) == value]
    return runs


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
