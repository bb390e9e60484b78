"""Weighs the members so that the constraints hold on new data, and not only on the training rows."""

import warnings

import torch
from torch import Tensor

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.guarantees.intervals import Sample, is_rate, per_constraint
from derand_torch.guarantees.occam import risk
from derand_torch.guarantees.verdicts import roughly
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.linear_forms import LinearForms
from derand_torch.solvers.ensemble import Ensemble, Pool
from derand_torch.solvers.mixing import best_mixture, mix
from derand_torch.solvers.rows import Rows, count_members

_ROUNDING = 1e-6  # kept clear of each limit
_TOLERANCE = 2e-9  # the linear program's own precision


def tighten(pool: Pool, compiled: CompiledProblem, validation: Rows, confidence: float) -> Ensemble:
    """The best mixture that meets each inequality on the training rows, and with a margin on `validation`.

    A mixture's sampling error is at most the same mixture of its members' errors, so this is still a linear
    program. The weights are chosen on the rows that measure them, so the confidence is approximate.
    """
    delta = risk(confidence)
    stated = compiled.limits[compiled.stated]
    if not len(stated):
        raise DerandError("A confidence tightens constraints, and this problem has none. Leave it out.")
    compiled.require_rows(compiled.row_counts(validation.labels), "validation")
    tables = count_members(pool.members, compiled, validation)
    held_out = compiled.terms(tables)
    width = pool.terms.shape[1]
    errors = _sampling_errors(
        Sample.of(compiled, validation.labels), tables, pool.trained, delta / len(stated)
    )

    # The terms are those of the training rows, then those of the validation rows, then the errors.
    own_error = 2 * width + torch.arange(len(stated))[:, None]
    limits = LinearForms(
        torch.cat(
            [_beside(compiled.limits.index % width, 0), _beside(stated.index % width + width, own_error)]
        ),
        torch.cat([_beside(compiled.limits.weight, 0), _beside(stated.weight, 1)]),
    )
    goal = LinearForms(compiled.goal.index % width, compiled.goal.weight)
    terms = torch.cat([pool.terms, held_out, errors], dim=1)
    plain = best_mixture(compiled, pool.terms)

    # If the margins cannot be had, it is they that give way, and not the constraints on the training rows.
    tightened = torch.arange(len(limits)) >= len(compiled.limits)
    room = torch.where(tightened, 0.0, limits(plain @ terms).clamp(min=-_ROUNDING) + _TOLERANCE)
    slack = mix(terms, goal[:0], limits, room=room, elastic=tightened, least_slack=-_ROUNDING).slack
    room[tightened] = slack + _ROUNDING / 2
    weights = mix(terms, goal, limits, room=room, elastic=torch.zeros_like(tightened)).weights

    margins = _margins(compiled, held_out, errors, weights)
    untightened = _margins(compiled, held_out, errors, plain)
    if message := _shortage(compiled, held_out, weights, margins, untightened, len(validation), confidence):
        warnings.warn(message, DerandWarning, stacklevel=2)
    return Ensemble.of(pool, weights, margins)


def _beside(matrix: Tensor, column: Tensor | int) -> Tensor:
    return torch.cat([matrix, torch.as_tensor(column).to(matrix).expand(len(matrix), 1)], dim=1)


def _sampling_errors(sample: Sample, tables: Tensor, trained: Tensor, level: float) -> Tensor:
    """How far above its value on the rows each form may truly be, but for `level`: `[members, forms]`."""
    compiled = sample.compiled
    count = len(sample.compiled.rates)
    terms = compiled.terms(tables)
    stated = compiled.limits[compiled.stated]
    values = compiled.values(terms)
    (low, high) = sample.ends(tables, 2 * level)
    certain = ~trained[:, None] & ((values == 0) | (values == 1))  # a constant answer has no sampling error
    # A ratio's form is multiplied by its denominator; any other rate's denominator is one.
    reach = torch.stack([values - low, high - values], dim=2) * terms[:, count:-1, None]
    reach = torch.where(certain[..., None] | reach.isnan(), 0.0, reach)
    varies = is_rate(compiled, stated)
    index = stated.index * varies
    upward = (stated.weight > 0).long()
    size = stated.weight.abs()
    in_quadrature = _compares_like_rates(compiled, stated)
    errors = terms.new_empty(len(terms), len(stated))
    for member, own in enumerate(reach):
        parts = torch.where(varies, size * own[index, upward], 0.0)
        errors[member] = torch.where(in_quadrature, parts.norm(dim=1), parts.sum(1))
    if not errors.isfinite().all():
        raise DerandError("A confidence on squared_error() needs targets between 0 and 1. Rescale them.")
    return errors


def _compares_like_rates(compiled: CompiledProblem, forms: LinearForms) -> Tensor:
    """Differences of one rate between two sets of rows. Rows in both sets only make the error smaller."""
    kinds: dict[object, int] = {}
    kind = torch.tensor(
        [kinds.setdefault((r.definition, r.arguments, r.label), len(kinds)) for r in compiled.rates]
    )
    varies = is_rate(compiled, forms)
    signs = forms.weight.sign() * varies
    return (varies.sum(1) == 2) & (signs.sum(1) == 0) & ((signs * kind[forms.index * varies]).sum(1) == 0)


def _margins(compiled: CompiledProblem, held_out: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """The mixture's errors in the units of `CompiledProblem.excess`, for every form of the limits."""
    count = len(compiled.rates)
    stated = compiled.limits[compiled.stated]
    terms = weights @ held_out
    denominators = (stated.index >= count) & (stated.index < 2 * count)
    scale = torch.where(denominators, terms[stated.index], 1.0).prod(1)
    margins = torch.zeros(len(compiled.limits), dtype=torch.float64)
    margins[compiled.stated] = (weights @ errors / scale).nan_to_num(0.0)
    return margins


def _shortage(
    compiled: CompiledProblem,
    held_out: Tensor,
    weights: Tensor,
    margins: Tensor,
    untightened: Tensor,
    rows: int,
    confidence: float,
) -> str | None:
    """What to say if a constraint has less room than the sampling error of the model that it would get."""
    constraints = compiled.problem.constraints
    stated = compiled.stated
    unmet = per_constraint(compiled, (compiled.excess(weights @ held_out) + margins)[stated])
    error = per_constraint(compiled, untightened[stated])
    room = -torch.stack(
        [per_constraint(compiled, compiled.excess(terms)[stated]) for terms in held_out]
    ).amin(0)
    shortage = error / room.clamp(min=_ROUNDING)
    worst = int(unmet.argmax() if unmet.max() > _ROUNDING else shortage.argmax())
    start = f"{rows:,} validation rows are too few for {constraints[worst]} at confidence {confidence:g}"
    if room[worst] <= _ROUNDING:
        return (
            f"No number of rows is enough for {constraints[worst]}: no model meets it with room. Loosen it."
        )
    if unmet[worst] > _ROUNDING:
        # The margin shrinks with the root of the rows, and has to give up what is exceeded.
        left = max(per_constraint(compiled, margins[stated])[worst].item() - unmet[worst].item(), 0.0)
        start += f": with its margin it is exceeded by {unmet[worst]:.3f}, so this is only the closest model."
        if not left:
            return f"{start} Loosen the constraints."
        needed = rows * (1 + unmet[worst].item() / left) ** 2
    elif shortage[worst] > 1:
        needed = rows * (2 * shortage[worst].item()) ** 2  # for the error to take half of the room
        start += (
            f": its sampling error is {error[worst]:.3f} and its room {room[worst]:.3f}, "
            "so the model pays by answering more rows with a constant."
        )
    else:
        return None
    return (
        f"{start} It would take roughly {roughly(needed):,} validation rows; or loosen it, or merge groups."
    )
