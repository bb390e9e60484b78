"""Weighs the members so that the constraints hold on new rows, and not only on the training rows.

Each inequality gets a margin of z standard errors, with z just large enough for all to hold together, plus
what choosing the weights on these rows flatters it by. Both come from the bootstrap, so the confidence is an
estimate.
"""

import math
import warnings

import torch
from scipy.special import ndtri
from torch import Tensor

from derand_torch.arguments import checked
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.kernels.hashing import mix
from derand_torch.kernels.linear_bank import LinearBank
from derand_torch.kernels.members import Members
from derand_torch.rates import held_out
from derand_torch.rates.cells import tally
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.counting import events_of
from derand_torch.rates.inequalities import LEAST_ACCEPTED
from derand_torch.solvers.ensemble import Ensemble, Margins, Pool, Widen
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData
from derand_torch.strategies.margins import stacked

_ROWS_PER_FEATURE = 20  # with so many, a linear model has learnt too little of its rows to flatter them
_RESAMPLES = 2_000
_BLOCKS = 1_024  # of rows, which are resampled whole
_MIRRORED = 8  # pairs of resamples on which the mixture is chosen again
_REPLAYS = 32  # pairs of samples of noise under which it is chosen again
_FEW_LIMITS = 200  # with more, choosing is so slow that fewer samples are taken
_NO_NOISE = 1e-9
_EULER = 0.5772
_EVENTS = 2**20  # counted at once
_NUMBERS = 2**24  # in all blocks' tables, or all resamples' forms
_MOST_ROOM = 0.9  # the share of a constraint's room that a margin may take; the rest is for the strategies
_RETREATS = (1.0, 0.75, 0.5, 0.25, 0.0)  # of the margins, where the constraints together leave less room
_NO_LIMIT = -1e3  # the margin of a form that the held-out rows cannot meet at all
_NOTICEABLE = 0.03  # a shortfall in confidence


def tighten(pool: Pool, data: FitData, confidence: float, widen: Widen | None = None) -> Ensemble:
    """The best mixture that meets the constraints on the training rows, and with margins on held-out rows."""
    confidence = checked("confidence", confidence)
    compiled = data.require_compiled("A confidence")
    if not len(compiled.limits):
        raise DerandError("A confidence tightens constraints, and this problem has none. Leave it out.")
    pooled = _can_pool(pool, data)
    if not pooled:
        compiled.require_rows(compiled.row_counts(data.validation.labels), "validation")
    rows = stacked(data.counted_rows or data.rows, data.validation).scored(pool.members)
    doubled = held_out.twice(compiled, pooled)
    half = held_out.second_half(doubled)
    by_block = _block_tables(pool.members, None, doubled, rows)
    terms = doubled.terms(by_block.sum(1))
    plain = best_mixture(held_out.with_margins(doubled, terms.new_full((half.start,), _NO_LIMIT)), terms)
    allowed = max(0.0, doubled.excess(plain @ terms)[: half.start].max().item()) + 1e-6
    room = _MOST_ROOM * _room(doubled, terms)[half]
    noise = sampling_noise(Ensemble.of(pool, plain), doubled, rows)[:, half]
    error = noise.std(0)
    alone = float(ndtri(confidence))
    shared = float(ndtri(1 - (1 - confidence) / len(error)))  # with the risk shared among all inequalities
    if widen:
        # Members that were found for the stated limits may meet a margin only when mixed with a constant.
        for errors in (alone, shared + 1):
            pool = widen(pool, held_out.with_margins(doubled, (errors * error).minimum(room)), rows)
        by_block = _block_tables(pool.members, None, doubled, rows)
        terms = doubled.terms(by_block.sum(1))
        room = _MOST_ROOM * _room(doubled, terms)[half]
    accepts_some = _accepts_some(doubled, plain @ terms[: len(plain)])

    def solve(wanted: Tensor) -> tuple[Tensor, Tensor]:
        for margins in (
            *(share * wanted.minimum(room) for share in _RETREATS),
            torch.full_like(room, _NO_LIMIT),
        ):
            tightened = held_out.with_margins(doubled, margins)
            weights = best_mixture(tightened, terms)
            mixed = weights @ terms
            if tightened.violation(mixed) <= allowed and _accepts_some(doubled, mixed) >= accepts_some:
                break
        return weights, margins

    _, margins = solve(alone * error)
    optimism = _optimism(held_out.with_margins(doubled, margins), by_block)[half].clamp(min=0)
    further = _further_errors(doubled, terms, margins, noise, confidence)
    wanted = (alone + further) * error + optimism
    weights, margins = solve(wanted)

    noise = sampling_noise(Ensemble.of(pool, weights), doubled, rows)[:, half]
    reached = _coverage(doubled.excess(weights @ terms)[half] + optimism, noise)
    if (margins < wanted).any() and reached < confidence - _NOTICEABLE:
        # Denied margins cannot be tried out, so the advice shares the risk among all inequalities.
        wanted = wanted.maximum(shared * error + optimism)
        worst = int((wanted - margins.clamp(min=0)).argmax())
        constraint = compiled.problem.constraints[int(compiled.owner[worst])]
        count = len(rows) if pooled else len(data.validation)
        shortage = _shortage(wanted[worst].item(), margins[worst].item(), count)
        message = (
            f"{count:,} rows are too few for {constraint} at confidence {confidence:g}. This is the closest "
            f"model, with an estimated confidence of {reached:.2f}. {shortage}"
        )
        warnings.warn(message, DerandWarning, stacklevel=2)
    return Ensemble.of(pool, weights, Margins(rows, held_out.with_margins(doubled, margins), margins, terms))


def _can_pool(pool: Pool, data: FitData) -> bool:
    """Whether the training rows count as evidence too."""
    is_simple = isinstance(pool.members.bank, LinearBank)
    has_room = len(data.rows) >= _ROWS_PER_FEATURE * pool.members.grid.width
    return is_simple and has_room and not data.validation_repeats_rows


def _accepts_some(compiled: CompiledProblem, terms: Tensor) -> bool:
    """Whether every bounded ratio has rows. Accepting nobody meets any margin on equal precision."""
    return bool((compiled.limits[compiled.stated.stop :](terms) < LEAST_ACCEPTED).all())


def _room(compiled: CompiledProblem, terms: Tensor) -> Tensor:
    """For each limit, by how much some member meets the whole constraint that it comes from."""
    excess = compiled.excess(terms).nan_to_num(-torch.inf)
    owner = compiled.owner[compiled.stated].expand(len(terms), -1)
    worst = excess.new_full((len(terms), len(compiled.problem.constraints)), -torch.inf)
    worst = worst.scatter_reduce(1, owner, excess[:, compiled.stated], "amax")
    return (-worst.amin(0)).clamp(min=0)[compiled.owner]


def _block_tables(members: Members, weights: Tensor | None, compiled: CompiledProblem, rows: Rows) -> Tensor:
    """Tables of counts `[models, blocks, cells, events + 1]` for random blocks of the rows.

    The models are the members, or with `weights` one that draws a member for each row. Rows that share a key
    share a block, so they do not pass for independent evidence.
    """
    random = torch.Generator().manual_seed(0)
    models = len(members) if weights is None else 1
    cells = compiled.cells.count
    blocks = min(_BLOCKS, max(32, _NUMBERS // (models * cells * (compiled.events + 1))))
    tables = torch.zeros(models, blocks * cells, compiled.events + 1, dtype=torch.float64)
    for inputs, labels in rows:
        anywhere = torch.randint(blocks, (len(labels),), generator=random).to(labels.y.device)
        block = anywhere if labels.key is None else mix(labels.key.long()) % blocks
        bins = block[:, None] * cells + compiled.cells(labels)
        for some in inputs.blocks(max(1024, _EVENTS // (models * compiled.events))):
            batch = members.project(inputs[some])
            if weights is None:
                decisions = members(batch)
            else:
                drawn = torch.multinomial(weights, batch.inputs.rows, replacement=True, generator=random)
                decisions = members(batch, drawn.to(bins.device))[:, None]
            events = events_of(compiled.output, compiled.edges, decisions, labels.y[some])
            tables += tally(events, bins[some], blocks * cells, labels[some].weight).cpu()
    return tables.view(models, blocks, cells, -1)


def _optimism(compiled: CompiledProblem, by_block: Tensor) -> Tensor:
    """By how much each limit looks better on the rows that chose the mixture than it is, by the bootstrap.

    Each resample has a mirror image, so that plain sampling noise cancels.
    """
    random = torch.Generator().manual_seed(0)
    truth = compiled.terms(by_block.sum(1))
    flattered = []
    for doubled in torch.randint(2, (_MIRRORED, by_block.shape[1]), generator=random).double():
        for counts in (2 * doubled, 2 - 2 * doubled):
            seen = compiled.terms(torch.tensordot(counts, by_block, dims=([0], [1])))
            seen = torch.where(seen.isfinite(), seen, truth)  # a resample may lack a tiny group
            weights = best_mixture(compiled, seen)
            flattered.append(compiled.excess(weights @ truth) - compiled.excess(weights @ seen))
    return torch.stack(flattered).nan_to_num(0.0).mean(0)


def sampling_noise(ensemble: Ensemble, compiled: CompiledProblem, rows: Rows) -> Tensor:
    """How other samples would move each limit, `[resamples, limits]`, for a model that draws once a row."""
    random = torch.Generator().manual_seed(0)
    (tables,) = _block_tables(ensemble.members, ensemble.weights, compiled, rows)
    blocks = len(tables)
    whole = tables.sum(0)
    resamples = min(_RESAMPLES, max(200, _NUMBERS // max(len(compiled.limits), whole.numel())))
    counts = torch.poisson(torch.ones(resamples, blocks, dtype=torch.float64), random)
    resampled = compiled.excess(compiled.terms(torch.tensordot(counts, tables, dims=1)))
    return (resampled - compiled.excess(compiled.terms(whole))).nan_to_num(0.0)


def _coverage(excess: Tensor, noise: Tensor) -> float:
    return (excess - noise <= 0).all(1).double().mean().item()


def _further_errors(
    doubled: CompiledProblem, terms: Tensor, margins: Tensor, noise: Tensor, confidence: float
) -> float:
    """How many standard errors the `margins` lack for all inequalities to hold together.

    The mixture is chosen again under each sample's noise. Treating the inequalities as separate risks would
    ask for too much, because meeting one often gives room in the others.
    """
    half = held_out.second_half(doubled)
    error = noise.std(0)
    normal = float(ndtri(confidence))
    # One that was denied its own margin is reported instead. No margin on the others would make up for it.
    counted = (error > _NO_NOISE) & (margins >= normal * error - _NO_NOISE)
    if not counted.any():
        return 0.0
    some = noise[: _REPLAYS if len(error) <= _FEW_LIMITS else _MIRRORED]
    worst = []
    for shift in torch.cat([some, -some]):
        weights = best_mixture(held_out.with_margins(doubled, margins + shift), terms)
        worst.append((doubled.excess(weights @ terms)[half] / error)[counted].nan_to_num(-torch.inf).max())
    spread, mean = torch.std_mean(torch.stack(worst))
    # So few samples do not show the tail. That of a maximum lies between a normal's and Gumbel's.
    gumbel = (-math.log(-math.log(confidence)) - _EULER) * math.sqrt(6) / math.pi
    return max(0.0, float(mean + max(normal, gumbel) * spread))


def _shortage(wanted: float, granted: float, rows: int) -> str:
    loosen = f"Loosen it by {math.ceil((wanted - max(granted, 0)) / _MOST_ROOM * 1000) / 1000:g}"
    if granted <= 0:
        return f"{loosen} or more: no model meets it with room."
    needed = round(
        float(f"{rows * (wanted / granted) ** 2:.2g}")
    )  # the error shrinks with the root of the rows
    return f"{loosen}, merge small groups, or bring roughly {needed:,} rows."
