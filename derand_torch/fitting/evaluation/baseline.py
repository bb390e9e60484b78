"""The unconstrained model that a run is compared with."""

from collections.abc import Callable

from torch import Tensor

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.ensemble import Pool
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import single

Calibration = Callable[[Tensor, Labels], Tensor]  # from a network's scores to its offsets `[width]`

_CALIBRATION_ROWS = 500_000


def as_trained(pool: Pool, rows: Rows, calibration: Calibration | None = None) -> Deterministic:
    """The pool's first trained member: the network itself, with no threshold searched for."""
    model = single(pool.members, pool.trained.nonzero()[0]).cpu()
    if calibration is not None:
        member = model.members
        sample = rows.thinned(_CALIBRATION_ROWS)
        scores = sample.each(lambda inputs, _: member.bank(member.project(inputs))[:, 0])
        member.offsets = calibration(scores, sample.labels)[None]
    return model


def best_member(pool: Pool, compiled: CompiledProblem) -> Deterministic:
    """The member with the best objective: on the training rows, or as estimated for new ones."""
    losses = pool.estimate.compiled.loss(pool.estimate.terms) if pool.estimate else compiled.loss(pool.terms)
    return single(pool.members, losses.argmin()).cpu()
