"""Tells when an ensemble meets its constraints only on the rows that it was trained on."""

import torch

from derand_torch.guarantees.confidence import sampling_noise
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows, count_members

_FALSE_ALARMS = 0.01  # for all inequalities together, by a normal approximation


def missed_on(validation: Rows, ensemble: Ensemble, compiled: CompiledProblem) -> str | None:
    """What to say if a constraint that training met is missed here by more than sampling error explains."""
    table = ensemble.expected(count_members(ensemble.members, compiled, validation))
    excess = compiled.excess(compiled.terms(table))
    was_met = compiled.excess(ensemble.training_terms()) <= 1e-6
    if not (was_met & (excess > 0)).any():
        return None
    error = sampling_noise(ensemble, compiled, validation).std(0)
    z = -torch.special.ndtri(torch.tensor(_FALSE_ALARMS / len(excess)))
    beyond = torch.where(was_met & (excess > z * error), excess, 0.0)[compiled.stated]
    if not beyond.any():
        return None
    index = int(compiled.owner[compiled.stated][beyond.argmax()])
    miss = compiled.miss(compiled.figures(compiled.terms(table)), index, 3)
    return (
        f"{compiled.problem.constraints[index]} is met on the training rows, but missed {miss} on the "
        f"{len(validation):,} validation rows, which is more than sampling error. The network has learnt "
        'its training rows. Use dr.Lagrangian(constrain_on="val") to meet the constraints on held-out rows.'
    )
