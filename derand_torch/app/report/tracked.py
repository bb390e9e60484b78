"""Reads finished runs back from MLflow."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mlflow.entities import Run

from derand_torch.app.tracking import connect, reaching
from derand_torch.errors import DerandError, nearest

_PAGE = 500
_OURS = "attributes.status = 'FINISHED' AND tags.objective LIKE '%'"  # the store may hold other runs too
_NEWEST_FIRST = ["attributes.start_time DESC"]
_CONSEQUENCE = "Nothing was compared."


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
