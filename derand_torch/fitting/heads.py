"""Candidates that are linear heads on cell chances. The best head for given costs has them as its weights."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from derand_torch.fitting.chances import Cells, ChanceModel
from derand_torch.fitting.smoothing import smoothed
from derand_torch.fitting.thresholds import Found
from derand_torch.kernels.heads import WEIGHT_BITS, CellChances, Heads
from derand_torch.kernels.members import Members
from derand_torch.kernels.projection import Grid
from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.best_response import best_responses, class_mean_responses
from derand_torch.solvers.cuts import Cuts
from derand_torch.solvers.ensemble import Pool
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData

_PATIENCE = 6  # rounds without a gain: the chances are estimates, so one such round proves nothing


def fit_heads(
    data: FitData,
    model: ChanceModel,
    *,
    smoothing: bool,
    scorer: CellChances | None = None,
    of_label: Tensor | None = None,
) -> Found:
    """Fit the scorer, unless it is given, and search for heads. The first is the label model's own answer.

    `of_label` `[rows, classes]` stands in for the label model's chances on the training rows. It is for a
    model that is outside torch, or that knows those rows too well.
    """
    compiled = data.require_compiled("Boosting")
    cells = Cells(compiled, data.rows)
    scorer = scorer or model.fit(cells)
    own, of_group = scorer.factors(cells.x)
    label_chances = own if of_label is None else of_label
    if model.label is not None:
        scorer = scorer.replace(odds=cells.odds_for(label_chances))
    chances = scorer.joined(label_chances, of_group)

    def out_of_fold() -> Rows:
        assert scorer is not None
        unseen_label, unseen_group = model.out_of_fold(cells)
        return _scored(data.rows, scorer.joined(unseen_label if of_label is None else of_label, unseen_group))

    fitted = replace(
        data, rows=_scored(data.rows, chances), get_validation=out_of_fold, validation_repeats_rows=True
    )
    if smoothing:
        fitted = smoothed(fitted, chances, cells.places)
    respond = _Responder(compiled, fitted.rows, cells.places)
    if len(compiled.goal):
        responses = best_responses(compiled, respond.row_counts, respond, _PATIENCE)
        weights = None
    else:
        responses, weights = class_mean_responses(compiled, respond.row_counts, respond)
        weights = torch.cat([weights.new_zeros(1), weights])
    plain = _plain_head(compiled, scorer)
    heads = torch.cat([plain[None], responses.parameters])
    terms = torch.cat([compiled.terms(respond.table(plain))[None], responses.terms])
    multipliers = torch.cat([responses.multipliers[:1], responses.multipliers])
    members = _members(compiled, scorer, heads, cells.x)
    return Found(replace(Pool.of(members, terms), weights=weights), fitted, multipliers)


class _Responder:
    """A head is `[width, chances + 1]`: integer weights, and then the offset."""

    def __init__(self, compiled: CompiledProblem, rows: Rows, places: Tensor) -> None:
        self.compiled = compiled
        self.labels = rows.labels
        self.places = places
        self.chances = torch.cat([block.scores for block in rows.blocks if block.scores is not None]).double()
        self.cell = compiled.cells(rows.labels)
        self.row_counts = compiled.row_counts(rows.labels)

    def __call__(self, costs: Tensor) -> tuple[Tensor, Tensor]:
        weight = _whole(-costs[self.places].T)
        if self.compiled.output.kind == "multiclass":
            head = torch.cat([weight, torch.zeros_like(weight[:, :1])], dim=1)
            return head, self.table(head)
        # The chances rank the rows; the threshold that is best for the counted costs is searched for.
        count = self.compiled.cells.count
        cuts = (Cuts(scores, self.cell, count, self.labels.weight) for scores in weight @ self.chances.T)
        edges, accepted = zip(*map(Cuts.cheapest, cuts, costs.T), strict=True)
        head = torch.cat([weight, -torch.stack(edges)[:, None]], dim=1)
        return head, torch.stack([*accepted, self.row_counts[:, ROWS]], dim=1)

    def table(self, head: Tensor) -> Tensor:
        decisions = self.compiled.output.decide(self.chances @ head[:, :-1].T + head[:, -1])
        return self.compiled.table(decisions[:, None], self.labels)[0]


def _whole(weight: Tensor) -> Tensor:
    return (weight / weight.abs().max().clamp(min=1e-300) * 2**WEIGHT_BITS).round()


def _plain_head(compiled: CompiledProblem, scorer: CellChances) -> Tensor:
    """The likeliest label, by the label model's own chances."""
    by_label = torch.diag(1 / scorer.odds).repeat_interleave(scorer.groups, dim=1)
    if compiled.output.kind == "binary":
        by_label = by_label.diff(dim=0).expand(compiled.output.width, -1)
    return torch.nn.functional.pad(_whole(by_label), (0, 1))


def _members(compiled: CompiledProblem, scorer: CellChances, heads: Tensor, x: Tensor) -> Members:
    bank = Heads(scorer, heads[..., :-1].long(), x.shape[1])
    row = {"shape": [x.shape[1]], "floating": True}
    source = torch.arange(len(heads))
    return Members(asdict(compiled.output), Grid.fit(x), bank, source, heads[..., -1].clone(), row=row)


def _scored(rows: Rows, chances: Tensor) -> Rows:
    (inputs,) = rows.blocks
    return replace(rows, blocks=[replace(inputs, scores=chances)])
