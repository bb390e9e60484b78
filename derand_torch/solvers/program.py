"""The linear program over mixtures of members. It keeps its basis as members are added."""

from typing import NamedTuple

import highspy
import numpy as np
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.linear_forms import LinearForms, ordered_pairs

TOLERANCE = 1e-9
_BATCH = 200  # rows that enter the program at once
_OBJECTIVE, _SLACK = 0, 1  # the first variables. One for each spread follows, and then the members' weights
_OPTIONS: dict[str, bool | float | str] = {
    "output_flag": False,
    "presolve": "off",
    "solver": "simplex",
    "simplex_strategy": 0,  # primal after new members, dual after new rows
    "primal_feasibility_tolerance": TOLERANCE,
}


class Mixture(NamedTuple):
    weights: Tensor  # [members]
    slack: float
    multipliers: Tensor  # [goal + limits]: the dual values


class Program:
    """Minimises max(goal) + penalty·s over mixtures of the members, subject to limits ≤ room + s·elastic.

    Only the limits that a solution breaks enter it. Simplex returns a vertex, so with m inequalities and a
    linear goal at most m + 1 members have weight.

    Attributes:
        terms: Those of the members so far, `[members, terms]`.
    """

    def __init__(
        self,
        goal: LinearForms,
        limits: LinearForms,
        *,
        room: Tensor | None = None,
        elastic: Tensor | None = None,
        penalty: float = 1.0,
        least_slack: float = 0.0,
    ) -> None:
        self.terms = torch.zeros(0, dtype=torch.float64)
        self._rows = _Rows(goal, limits, room, elastic)
        self._active = torch.zeros(0, dtype=torch.long)  # the rows that have entered, in their order there
        self._own = self._rows.own.shape[1]
        self._highs = highspy.Highs()
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)
        self._highs.addVars(self._own, np.full(self._own, -np.inf), np.full(self._own, np.inf))
        self._highs.changeColCost(_OBJECTIVE, 1.0 if len(goal) else 0.0)
        self._highs.changeColCost(_SLACK, penalty)
        self._highs.changeColBounds(_SLACK, least_slack, np.inf)
        self._highs.addRow(1.0, 1.0, 0, [], [])  # the weights' sum

    def add(self, terms: Tensor) -> None:
        """Further members, `[members, terms]`."""
        count = len(terms)
        self.terms = torch.cat([self.terms, terms])
        columns = torch.cat([terms.new_ones(count, 1), self._rows.forms[self._active](terms)], dim=1)
        self._highs.addCols(
            count, np.zeros(count), np.zeros(count), np.full(count, np.inf), *_sparse(columns)
        )

    def solve(self) -> Mixture:
        rows = self._rows
        if not len(self._active):
            self._enter(rows.first(self.terms.mean(0)))
        while True:
            own, weights, duals = self._run()
            if len(self._active) == len(rows.forms):
                break
            excess = (rows.forms(weights @ self.terms) + rows.own @ own - rows.room).index_fill(
                0, self._active, 0
            )
            worst = excess.topk(min(len(excess), _BATCH))
            if worst.values[0] <= TOLERANCE:
                break
            self._enter(worst.indices[worst.values > TOLERANCE])
        duals = duals.new_zeros(len(rows.forms)).index_copy(0, self._active, duals)
        return Mixture(weights / weights.sum(), own[_SLACK].item(), rows.multipliers(duals))

    def _enter(self, new: Tensor) -> None:
        rows = self._rows
        self._active = torch.cat([self._active, new])
        matrix = torch.cat([rows.own[new], rows.forms[new](self.terms).T], dim=1)
        self._highs.addRows(len(new), np.full(len(new), -np.inf), rows.room[new].numpy(), *_sparse(matrix))

    def _run(self) -> tuple[Tensor, Tensor, Tensor]:
        """The program's own variables, the members' weights, and the active rows' duals."""
        self._highs.run()
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            self._highs.clearSolver()  # a kept basis can be too near singular to go on from
            self._highs.run()
        if (status := self._highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            reason = self._highs.modelStatusToString(status)
            raise DerandError(f"The linear program over the snapshots was not solved: {reason}")
        solution = self._highs.getSolution()
        values = torch.from_numpy(np.array(solution.col_value))
        duals = torch.from_numpy(-np.array(solution.row_dual)[1:])
        return values[: self._own], values[self._own :].clamp(min=0), duals.clamp(min=0)


class _Rows:
    """The goal and the limits as `forms`(terms) + `own` @ the program's own variables ≤ `room`.

    A spread over G groups takes 2G rows in place of its G(G − 1), with a variable v: high ≤ v and low ≤ −v.
    """

    def __init__(
        self, goal: LinearForms, limits: LinearForms, room: Tensor | None, elastic: Tensor | None
    ) -> None:
        forms = LinearForms.join([goal, limits])
        sides = torch.zeros(len(forms), 3, dtype=torch.float64)  # the two first variables, and the room
        sides[: len(goal), _OBJECTIVE] = -1
        sides[len(goal) :, _SLACK] = -1 if elastic is None else -elastic.double()
        sides[len(goal) :, -1] = 0 if room is None else room
        self._spreads = [
            each for each in forms.spreads if (sides[each.forms] == sides[each.forms.start]).all()
        ]
        self._is_single = torch.ones(len(forms), dtype=torch.bool)
        for spread in self._spreads:
            self._is_single[spread.forms] = False

        parts = [forms[self._is_single]]
        own = [torch.nn.functional.pad(sides[self._is_single], (0, len(self._spreads)))]
        for spread, v in zip(self._spreads, torch.eye(len(self._spreads)), strict=True):
            side = sides[spread.forms.start]
            parts += [spread.high, spread.low]
            own += [
                end.expand(len(spread.high), -1) for end in (torch.cat([side, -v]), torch.cat([0 * side, v]))
            ]
        self._sizes = [len(part) for part in parts]
        self.forms = LinearForms.join(parts)
        first, self.room, of_spreads = torch.cat(own).tensor_split([2, 3], dim=1)
        self.room = self.room[:, 0]
        self.own = torch.cat([first, of_spreads], dim=1)

    def first(self, terms: Tensor) -> Tensor:
        """The rows to start with: all of the goal and the spreads, and the limits that `terms` break most."""
        is_limit = ~self.own.index_fill(1, torch.tensor(_SLACK), 0).any(1)
        excess = torch.where(is_limit, self.forms(terms) - self.room, torch.inf)
        return excess.topk(min(len(excess), int((~is_limit).sum()) + _BATCH)).indices.sort().values

    def multipliers(self, duals: Tensor) -> Tensor:
        """For the forms as they were given. A spread's pairs share out what its ends have, in proportion."""
        single, *ends = duals.split(self._sizes)
        multipliers = duals.new_zeros(len(self._is_single)).masked_scatter(self._is_single, single)
        for spread, high, low in zip(self._spreads, ends[::2], ends[1::2], strict=True):
            first, second = ordered_pairs(len(high)).T
            multipliers[spread.forms] = high[first] * low[second] / low.sum().clamp(min=1e-300)
        return multipliers


def _sparse(matrix: Tensor) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Its rows as HiGHS takes them: the number of entries, where each row starts, the places, the values."""
    dense = matrix.numpy()
    row, place = dense.nonzero()
    return len(row), np.searchsorted(row, np.arange(len(dense))), place, dense[row, place]
