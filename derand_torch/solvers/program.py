"""The linear program over mixtures of members. It keeps its basis as members are added."""

from typing import NamedTuple

import highspy
import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.linear_forms import LinearForms

TOLERANCE = 1e-9
_BATCH = 200  # rows that enter the program at once
_ALL = slice(None)
_OBJECTIVE, _SLACK = 0, 1  # the first variables. One for each spread follows, and then the members' weights
_OPTIONS: dict[str, bool | float | str] = {
    "output_flag": False,
    "presolve": "off",
    "solver": "simplex",
    "simplex_strategy": 0,  # primal after new members, dual after new rows
    "primal_feasibility_tolerance": TOLERANCE,
}

Fence = LinearForms | None


class Mixture(NamedTuple):
    weights: Tensor  # [members]
    slack: float
    multipliers: Tensor  # [goal + limits]: the dual values


class Program:
    """Minimises max(goal) + penalty·s over mixtures of the members, subject to limits ≤ room + s·elastic.

    Only the limits that a solution breaks enter it. Simplex returns a vertex, so with m inequalities and a
    linear goal at most m + 1 members have weight. A `fence` is forms that must be at most zero whatever it
    costs, and that get no multipliers.
    """

    def __init__(
        self,
        goal: LinearForms,
        limits: LinearForms,
        fence: Fence = None,
        *,
        room: Tensor | None = None,
        elastic: Tensor | None = None,
        penalty: float = 1.0,
        least_slack: float = 0.0,
    ) -> None:
        self._terms = np.zeros((0, 0))
        self._rows = _Rows(goal, limits, fence or LinearForms.of([]), room, elastic)
        self._active = np.zeros(0, np.int64)  # the rows that have entered, in their order there
        self._own = self._rows.own.shape[1]
        self._highs = highspy.Highs()
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)
        self._highs.addVars(self._own, np.full(self._own, -np.inf), np.full(self._own, np.inf))
        self._highs.changeColCost(_OBJECTIVE, 1.0 if len(goal) else 0.0)
        self._highs.changeColCost(_SLACK, penalty)
        self._highs.changeColBounds(_SLACK, least_slack, np.inf)
        self._highs.addRow(1.0, 1.0, 0, [], [])  # the weights' sum

    @property
    def terms(self) -> Tensor:
        """Those of the members so far, `[members, terms]`."""
        return torch.from_numpy(self._terms)

    def add(self, terms: Tensor) -> None:
        """Further members, `[members, terms]`."""
        new = terms.numpy()
        self._terms = np.concatenate([self._terms.reshape(-1, new.shape[1]), new])

    def solve(self) -> Mixture:
        rows = self._rows
        self._enter_members()
        if not len(self._active):
            self._enter_rows(rows.first(self._terms.mean(0)))
        while True:
            own, weights, of_active = self._run()
            if len(self._active) == len(rows.room):
                break
            excess = rows.forms(weights @ self._terms) + rows.own @ own - rows.room
            excess[self._active] = 0
            broken = np.flatnonzero(excess > TOLERANCE)
            if not len(broken):
                break
            self._enter_rows(broken[np.argsort(-excess[broken])[:_BATCH]])
        duals = np.zeros(len(rows.room))
        duals[self._active] = of_active
        multipliers = torch.from_numpy(rows.multipliers(duals))
        return Mixture(torch.from_numpy(weights / weights.sum()), float(own[_SLACK]), multipliers)

    def _enter_members(self) -> None:
        new = self._terms[self._highs.getNumCol() - self._own :]
        count = len(new)
        columns = np.concatenate([np.ones((count, 1)), self._rows.forms(new, self._active)], axis=1)
        self._highs.addCols(
            count, np.zeros(count), np.zeros(count), np.full(count, np.inf), *_sparse(columns)
        )

    def _enter_rows(self, new: np.ndarray) -> None:
        rows = self._rows
        self._active = np.concatenate([self._active, new])
        matrix = np.concatenate([rows.own[new], rows.forms(self._terms, new).T], axis=1)
        self._highs.addRows(len(new), np.full(len(new), -np.inf), rows.room[new], *_sparse(matrix))

    def _run(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The program's own variables, the members' weights, and the active rows' duals."""
        self._highs.run()
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            self._highs.clearSolver()  # a kept basis can be too near singular to go on from
            self._highs.run()
        if (status := self._highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            reason = self._highs.modelStatusToString(status)
            raise DerandError(f"The linear program over the snapshots was not solved: {reason}")
        solution = self._highs.getSolution()
        values = np.array(solution.col_value)
        duals = -np.array(solution.row_dual)[1:]
        return values[: self._own], np.maximum(values[self._own :], 0), np.maximum(duals, 0)


class _Rows:
    """The goal and the limits as `forms`(terms) + `own` @ the program's own variables ≤ `room`.

    A spread over G groups takes 2G rows in place of its G(G − 1), with a variable v: high ≤ v and low ≤ −v.
    They are held in NumPy, whose calls cost a fraction of torch's on so few numbers.
    """

    def __init__(
        self,
        goal: LinearForms,
        limits: LinearForms,
        fence: LinearForms,
        room: Tensor | None,
        elastic: Tensor | None,
    ) -> None:
        count = len(goal) + len(limits)
        rooms = np.zeros(count)
        own = np.zeros((count, 2))
        rooms[len(goal) :] = 0 if room is None else room.numpy()
        own[: len(goal), _OBJECTIVE] = -1
        own[len(goal) :, _SLACK] = -1 if elastic is None else -elastic.double().numpy()

        self._is_single = np.ones(count, bool)
        self._spreads = []
        for first, forms in ((0, goal), (len(goal), limits)):
            for spread in forms.spreads:
                places = slice(first + spread.forms.start, first + spread.forms.stop)
                if np.ptp(rooms[places]) == np.ptp(own[places, _SLACK]) == 0:
                    self._spreads.append(spread._replace(forms=places))
                    self._is_single[places] = False

        singles = np.flatnonzero(self._is_single)
        of_goal, of_limits = map(torch.from_numpy, np.split(self._is_single, [len(goal)]))
        ends = [end for spread in self._spreads for end in (spread.high, spread.low)]
        joined = LinearForms.join([goal[of_goal], limits[of_limits], *ends, fence])
        self._index = joined.index.numpy()
        self._weight = joined.weight.numpy()
        self._starts = np.cumsum([len(singles), *map(len, ends)])
        self.room = np.zeros(len(joined))
        self.own = np.zeros((len(joined), 2 + len(self._spreads)))
        self.room[: len(singles)] = rooms[singles]
        self.own[: len(singles), :2] = own[singles]
        for number, spread in enumerate(self._spreads):
            high, low = self._ends(number)
            self.room[high] = rooms[spread.forms.start]
            self.own[high, :2] = own[spread.forms.start]
            self.own[high, 2 + number] = -1
            self.own[low, 2 + number] = 1

    def forms(self, terms: np.ndarray, rows: np.ndarray | slice = _ALL) -> np.ndarray:
        return (terms[..., self._index[rows]] * self._weight[rows]).sum(-1)

    def first(self, terms: np.ndarray) -> np.ndarray:
        """The rows to start with: all of the goal and the spreads, and the limits that `terms` break most."""
        is_needed = np.delete(self.own, _SLACK, axis=1).any(1)
        excess = np.where(is_needed, np.inf, self.forms(terms) - self.room)
        return np.sort(np.argsort(-excess)[: is_needed.sum() + _BATCH])

    def multipliers(self, duals: np.ndarray) -> np.ndarray:
        """For the forms as they were given. A spread's pairs share out what its ends have, in proportion."""
        multipliers = np.zeros(len(self._is_single))
        multipliers[self._is_single] = duals[: self._starts[0]]
        for number, spread in enumerate(self._spreads):
            high, low = (duals[end] for end in self._ends(number))
            shares = np.outer(high, low / max(low.sum(), 1e-300))
            multipliers[spread.forms] = shares[~np.eye(len(high), dtype=bool)]
        return multipliers

    def _ends(self, spread: int) -> tuple[slice, slice]:
        start, middle, stop = self._starts[2 * spread : 2 * spread + 3]
        return slice(start, middle), slice(middle, stop)


def _sparse(matrix: np.ndarray) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Its rows as HiGHS takes them: the number of entries, where each row starts, the places, the values."""
    row, place = matrix.nonzero()
    return len(row), np.searchsorted(row, np.arange(len(matrix))), place, matrix[row, place]
