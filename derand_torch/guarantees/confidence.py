"""Weighs the members so that the constraints hold on new rows, and not only on the training rows.

Each inequality gets a margin of z standard errors, with z just large enough for all to hold together. That is
a normal approximation on the rows that also choose the weights, so the confidence is an estimate.
"""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from derand_torch.arguments import checked
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.kernels.banks import LinearBank
from derand_torch.kernels.hashing import mix
from derand_torch.rates import held_out
from derand_torch.rates.cells import tally
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.events import events_of
from derand_torch.solvers.ensemble import Ensemble, Margins, Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import FitData

_ROWS_PER_FEATURE = 20  # with so many, a linear model has learnt too little of its rows to flatter them
_RESAMPLES = 2_000
_BLOCKS = 1_024  # of rows, which are resampled whole
_NUMBERS = 2**24  # in all blocks' tables, or all resamples' forms
_MOST_ROOM = 0.9  # the share of a constraint's room that a margin may take; the rest is for the strategies
_RETREATS = (1.0, 0.75, 0.5, 0.25, 0.0)  # of the margins, where the constraints together leave less room
_NO_LIMIT = -1e3  # the margin of a form that the held-out rows cannot meet at all
_NOTICEABLE = 0.03  # a shortfall in confidence


def tighten(pool: Pool, data: FitData, confidence: float) -> Ensemble:
    """The best mixture that meets the constraints on the training rows, and with margins on held-out rows."""
    confidence = checked("confidence", confidence)
    compiled = data.require_compiled("A confidence")
    if not len(compiled.limits):
        raise DerandError("A confidence tightens constraints, and this problem has none. Leave it out.")
    pooled = _can_pool(pool, data)
    if not pooled:
        compiled.require_rows(compiled.row_counts(data.validation.labels), "validation")
    rows = _both(data).scored(pool.members)
    doubled = held_out.twice(compiled, pooled)
    half = held_out.second_half(doubled)
    terms = doubled.terms(count_members(pool.members, doubled, rows))
    plain = best_mixture(held_out.with_margins(doubled, terms.new_full((half.start,), _NO_LIMIT)), terms)
    allowed = max(0.0, doubled.excess(plain @ terms)[: half.start].max().item()) + 1e-6
    room = _MOST_ROOM * _room(doubled, terms)[half]

    def solve(wanted: Tensor) -> tuple[Tensor, Tensor]:
        for margins in (
            *(share * wanted.minimum(room) for share in _RETREATS),
            torch.full_like(room, _NO_LIMIT),
        ):
            tightened = held_out.with_margins(doubled, margins)
            weights = best_mixture(tightened, terms)
            if tightened.violation(weights @ terms) <= allowed:
                break
        return weights, margins

    noise = _sampling_noise(Ensemble.of(pool, plain), doubled, rows)[:, half]
    error = noise.std(0)
    alone = torch.special.ndtri(torch.tensor(confidence)).item()
    excess = doubled.excess(solve(alone * error)[0] @ terms)[half]
    wanted = _joint_z(alone, excess, error, noise, confidence) * error
    weights, margins = solve(wanted)

    reached = _coverage(doubled.excess(weights @ terms)[half], noise)
    if reached < confidence - _NOTICEABLE:
        worst = int((wanted - margins.clamp(min=0)).argmax())
        constraint = compiled.problem.constraints[int(compiled.owner[worst])]
        count = len(rows) if pooled else len(data.validation)
        shortage = _shortage(wanted[worst].item(), margins[worst].item(), count)
        message = (
            f"{count:,} rows are too few for {constraint} at confidence {confidence:g}. This is the closest "
            f"model, with an estimated confidence of {reached:.2f}. {shortage}"
        )
        warnings.warn(message, DerandWarning, stacklevel=2)
    return Ensemble.of(pool, weights, Margins(margins, pooled, terms))


def with_margins(ensemble: Ensemble, data: FitData) -> tuple[Ensemble, FitData]:
    """What the strategies are to work on, so that the deterministic model itself keeps the margins."""
    margins = ensemble.margins
    assert margins is not None and ensemble.pool is not None
    doubled = held_out.twice(data.require_compiled("A confidence"), margins.pooled)
    tightened = replace(
        data,
        rows=_both(data).scored(ensemble.members),
        compiled=held_out.with_margins(doubled, margins.sizes),
        get_validation=lambda: _both(data),
        cluster_rows=data.cluster_rows or data.rows,
    )
    return replace(ensemble, pool=replace(ensemble.pool, terms=margins.terms)), tightened


def _can_pool(pool: Pool, data: FitData) -> bool:
    """Whether the training rows count as evidence too."""
    is_simple = isinstance(pool.members.bank, LinearBank)
    has_room = len(data.rows) >= _ROWS_PER_FEATURE * pool.members.grid.width
    return is_simple and has_room and not data.validation_repeats_rows


def _both(data: FitData) -> Rows:
    train = data.counted_rows or data.rows
    labels = held_out.stacked(train.labels, data.validation.labels)
    return Rows(train.blocks + data.validation.blocks, labels, train.is_sample or data.validation.is_sample)


def _room(compiled: CompiledProblem, terms: Tensor) -> Tensor:
    """For each limit, by how much some member meets the whole constraint that it comes from."""
    excess = compiled.excess(terms).nan_to_num(-torch.inf)
    owner = compiled.owner[compiled.stated].expand(len(terms), -1)
    worst = excess.new_full((len(terms), len(compiled.problem.constraints)), -torch.inf)
    worst = worst.scatter_reduce(1, owner, excess[:, compiled.stated], "amax")
    return (-worst.amin(0)).clamp(min=0)[compiled.owner]


def _sampling_noise(ensemble: Ensemble, compiled: CompiledProblem, rows: Rows) -> Tensor:
    """How other samples would move each limit, `[resamples, limits]`, for a model that draws once a row.

    Rows that share a key share a block, so they do not pass for independent evidence.
    """
    random = torch.Generator().manual_seed(0)
    members = ensemble.members
    cells = compiled.cells.count
    blocks = min(_BLOCKS, max(32, _NUMBERS // (cells * (compiled.events + 1))))
    tables = torch.zeros(blocks * cells, compiled.events + 1, dtype=torch.float64)
    for inputs, labels in rows:
        device = labels.y.device
        drawn = torch.multinomial(ensemble.weights, len(labels), replacement=True, generator=random).to(
            device
        )
        events = events_of(
            compiled.output, compiled.edges, members(members.project(inputs), drawn)[:, None], labels.y
        )
        anywhere = torch.randint(blocks, (len(labels),), generator=random).to(device)
        block = anywhere if labels.key is None else mix(labels.key.long()) % blocks
        tables += tally(events, block * cells + compiled.cells(labels), blocks * cells, labels.weight)[
            0
        ].cpu()
    tables = tables.view(blocks, cells, -1)
    whole = tables.sum(0)
    resamples = min(_RESAMPLES, max(200, _NUMBERS // max(len(compiled.limits), whole.numel())))
    counts = torch.poisson(torch.ones(resamples, blocks, dtype=torch.float64), random)
    resampled = compiled.excess(compiled.terms(torch.tensordot(counts, tables, dims=1)))
    return (resampled - compiled.excess(compiled.terms(whole))).nan_to_num(0.0)


def _coverage(excess: Tensor, noise: Tensor) -> float:
    return (excess - noise <= 0).all(1).double().mean().item()


def _joint_z(alone: float, excess: Tensor, error: Tensor, noise: Tensor, confidence: float) -> float:
    """The least z at which all forms hold together, if those with less room than z errors are given that."""
    for z in torch.arange(alone, alone + 3, 0.05).tolist():
        if _coverage(excess.minimum(-z * error), noise) >= confidence:
            break
    return z


def _shortage(wanted: float, granted: float, rows: int) -> str:
    loosen = f"Loosen it by {math.ceil((wanted - max(granted, 0)) / _MOST_ROOM * 1000) / 1000:g}"
    if granted <= 0:
        return f"{loosen} or more: no model meets it with room."
    needed = round(
        float(f"{rows * (wanted / granted) ** 2:.2g}")
    )  # the error shrinks with the root of the rows
    return f"{loosen}, merge small groups, or bring roughly {needed:,} rows."
