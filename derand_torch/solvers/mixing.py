"""The linear programs that weigh members: one for multipliers, and shrinking."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.linear_forms import LinearForms

_MARGIN = 1e-6  # asked of every inequality if it can be had, so that solver tolerance leaves none exceeded
_TOLERANCE = 1e-9
_BATCH = 200  # inequalities added to the program at once; a gap over 100 groups has 9,900


class Mixture(NamedTuple):
    weights: Tensor  # [members]
    slack: float
    multipliers: Tensor  # [goal + limits]: the dual values


def mix(
    terms: Tensor,
    goal: LinearForms,
    limits: LinearForms,
    *,
    room: Tensor | None = None,
    elastic: Tensor | None = None,
    penalty: float = 1.0,
    least_slack: float = 0.0,
) -> Mixture:
    """Minimise max(goal) + penalty·s over mixtures of `terms`, subject to limits ≤ room + s·elastic.

    Only the inequalities that a solution breaks enter the program. Simplex returns a vertex, so with m
    inequalities and a linear goal at most m + 1 members have weight.
    """
    members = len(terms)
    count = len(limits)
    room = torch.zeros(count, dtype=torch.float64) if room is None else room
    elastic = torch.ones(count, dtype=torch.float64) if elastic is None else elastic.double()
    active = (limits(terms.mean(0)) - room).topk(min(count, _BATCH)).indices
    costs = np.r_[np.zeros(members), 1.0, penalty]
    bounds = [(0, None)] * members + [(None, None) if len(goal) else (0, 0), (least_slack, None)]
    while True:
        rows = torch.zeros(len(goal) + len(active), members + 2, dtype=torch.float64)
        rows[:, :members] = torch.cat([goal(terms), limits[active](terms)], dim=1).T
        rows[: len(goal), -2] = -1
        rows[len(goal) :, -1] = -elastic[active]
        result = linprog(
            costs,
            A_ub=rows.numpy(),
            b_ub=np.r_[np.zeros(len(goal)), room[active].numpy()],
            A_eq=np.r_[np.ones(members), 0, 0][None],
            b_eq=[1.0],
            bounds=bounds,
            method="highs-ds",
            options={"presolve": False, "primal_feasibility_tolerance": _TOLERANCE},
        )
        if result.status != 0:
            raise DerandError(f"The linear program over the snapshots was not solved: {result.message}")
        weights = torch.from_numpy(result.x[:members]).clamp(min=0)
        slack = float(result.x[-1])
        broken = (limits(weights @ terms) - room - slack * elastic).index_fill(0, active, 0.0)
        worst = broken.topk(min(count, _BATCH))
        if not (worst.values > _TOLERANCE).any():
            break
        active = torch.cat([active, worst.indices[worst.values > _TOLERANCE]])
    multipliers = torch.zeros(len(goal) + count, dtype=torch.float64)
    present = torch.cat([torch.arange(len(goal)), len(goal) + active])
    multipliers[present] = -torch.from_numpy(result.ineqlin.marginals)
    return Mixture(weights / weights.sum(), slack, multipliers.clamp(min=0))


def shrink(terms: Tensor, goal: LinearForms, limits: LinearForms, owner: Tensor) -> Tensor:
    """Weights with the least worst violation, and among those the best objective.

    Where the constraints conflict, only those at fault stay exceeded: the rest are tightened in turn.
    """
    room = torch.zeros(len(limits), dtype=torch.float64)
    free = torch.ones(len(limits), dtype=torch.bool)
    while free.any():
        closest = mix(terms, goal[:0], limits, room=room, elastic=free, least_slack=-_MARGIN)
        room[free] = closest.slack + 2 * _TOLERANCE
        at_fault = free & torch.isin(owner, owner[free & (closest.multipliers > _TOLERANCE)])
        if closest.slack <= _TOLERANCE or not at_fault.any():
            break
        free &= ~at_fault
        # Each round builds on the last one's solution, so that must stay well inside what is now fixed.
        room = torch.where(free, 0.0, torch.maximum(room, limits(closest.weights @ terms) + _MARGIN / 10))
    return mix(terms, goal, limits, room=room, elastic=torch.zeros_like(free)).weights


def best_mixture(compiled: CompiledProblem, terms: Tensor) -> Tensor:
    return shrink(terms, compiled.goal, compiled.limits, compiled.owner)
