"""Candidates that are linear heads on cell probabilities. The best head for some costs has them as weights.

A head is `[width, probabilities + 1]`: integer weights, and then the offset.
"""

from dataclasses import asdict, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.fitting.boosted.probabilities import Cells, ScorerRecipe
from derand_torch.fitting.boosted.smoothing import cell_sizes, smoothed
from derand_torch.fitting.thresholds import Found
from derand_torch.kernels.heads import WEIGHT_BITS, CellProbabilities, Heads
from derand_torch.kernels.members import Members
from derand_torch.kernels.projection import Grid
from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.best_response import best_responses, class_mean_responses
from derand_torch.solvers.cuts import Cuts
from derand_torch.solvers.ensemble import Pool
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import FitData

_FEW_ROWS = 600  # in a cell. With more, out-of-fold scores change too little to be worth their time
_PATIENCE = 4  # rounds without a gain: the probabilities are estimates, so one such round proves nothing


def fit_heads(
    data: FitData,
    model: ScorerRecipe,
    *,
    smoothing: bool,
    scorer: CellProbabilities | None = None,
    of_label: Tensor | None = None,
) -> Found:
    """Fit the scorer, unless it is given, and search for heads. The first is the label model's own answer.

    `of_label` `[rows, classes]` stands in for the label model on the training rows. It is for a
    model that is outside torch, or that knows those rows too well.
    """
    compiled = data.require_compiled("Boosting")
    cells = Cells(compiled, data.rows)
    scorer = scorer or model.fit(cells)
    own, of_group = scorer.factors(cells.x)
    label_probabilities = own if of_label is None else of_label
    if model.label is not None:
        scorer = scorer.replace(odds=cells.odds_for(label_probabilities))
    probabilities = scorer.joined(label_probabilities, of_group)

    @cache
    def out_of_fold() -> Rows:
        assert scorer is not None
        unseen_label, unseen_group = model.out_of_fold(cells)
        return _scored(data.rows, scorer.joined(unseen_label if of_label is None else of_label, unseen_group))

    def measured_on(rows: Rows) -> FitData:
        counted = replace(data, rows=rows, get_validation=out_of_fold, validation_repeats_rows=True)
        return smoothed(counted, probabilities_of(rows), cells.places) if smoothing else counted

    fitted = measured_on(_scored(data.rows, probabilities))
    responders = [_Responder(compiled, [fitted.rows], cells.places)]
    unseen = None
    if smoothing and (len(compiled.limits) or not len(compiled.goal)) and cell_sizes(data).min() < _FEW_ROWS:
        unseen = measured_on(out_of_fold()).rows
        responders.append(_Responder(compiled, [fitted.rows, unseen], cells.places))

    weights = None
    if len(compiled.goal):
        searches = [best_responses(compiled, each.row_counts, each, _PATIENCE) for each in responders]
    else:
        responses, weights = class_mean_responses(compiled, responders[-1].row_counts, responders[-1])
        searches = [responses]
        weights = torch.cat([weights.new_zeros(1), weights])
    heads = torch.cat([_plain_head(compiled, scorer)[None], *(each.parameters for each in searches)])
    multipliers = torch.cat([searches[0].multipliers[:1], *(each.multipliers for each in searches)])
    members = _members(compiled, scorer, heads, cells.x)
    terms = compiled.terms(count_members(members, compiled, fitted.rows))
    return Found(replace(Pool.of(members, terms), weights=weights, unseen=unseen), fitted, multipliers)


class _Responder:
    """Gives the best head for costs, on all the `sets` of rows together."""

    def __init__(self, compiled: CompiledProblem, sets: list[Rows], places: Tensor) -> None:
        self.compiled = compiled
        self.labels = Labels.join([rows.labels for rows in sets])
        self.places = places
        self.probabilities = torch.cat([probabilities_of(rows) for rows in sets]).double()
        self.cell = compiled.cells(self.labels)
        self.row_counts = compiled.row_counts(self.labels)

    def __call__(self, costs: Tensor) -> tuple[Tensor, Tensor]:
        head = whole_heads(pad(-costs[self.places].T, (0, 1)))
        weight = head[:, :-1]
        if self.compiled.output.kind == "multiclass":
            decisions = (self.probabilities @ weight.T).argmax(1, keepdim=True)
            return head, self.compiled.table(decisions, self.labels)[0]
        # The probabilities rank the rows; the threshold that is best for the counted costs is searched for.
        count = self.compiled.cells.count
        cuts = (
            Cuts(scores, self.cell, count, self.labels.weight) for scores in weight @ self.probabilities.T
        )
        edges, accepted = zip(*map(Cuts.cheapest, cuts, costs.T), strict=True)
        head[:, -1] = -torch.stack(edges)
        return head, torch.stack([*accepted, self.row_counts[:, ROWS]], dim=1)


def whole_heads(heads: Tensor) -> Tensor:
    """Each scaled and rounded to the integers that the kernel takes."""
    largest = heads[..., :-1].abs().amax((-2, -1), keepdim=True)
    return (heads / torch.where(largest > 0, largest, 1) * 2**WEIGHT_BITS).round()


def heads_of(members: Members) -> Tensor:
    assert isinstance(members.bank, Heads)
    return torch.cat([members.bank.weight[members.source].double(), members.offsets[..., None]], dim=2)


def with_heads(members: Members, heads: Tensor) -> Members:
    """Other `heads` on the same scorer."""
    bank = members.bank.replace(weight=heads[..., :-1].long())
    return members.replace(bank=bank, source=torch.arange(len(heads)), offsets=heads[..., -1].clone())


def _plain_head(compiled: CompiledProblem, scorer: CellProbabilities) -> Tensor:
    """The likeliest label, by the label model's own probabilities."""
    by_label = torch.diag(1 / scorer.odds).repeat_interleave(scorer.groups, dim=1)
    if compiled.output.kind == "binary":
        by_label = by_label.diff(dim=0).expand(compiled.output.width, -1)
    return whole_heads(pad(by_label, (0, 1)))


def _members(compiled: CompiledProblem, scorer: CellProbabilities, heads: Tensor, x: Tensor) -> Members:
    bank = Heads(scorer, heads[..., :-1].long(), x.shape[1])
    row = {"shape": [x.shape[1]], "floating": True}
    source = torch.arange(len(heads))
    return Members(asdict(compiled.output), Grid.fit(x), bank, source, heads[..., -1].clone(), row=row)


def probabilities_of(rows: Rows) -> Tensor:
    return torch.cat([block.scores for block in rows.blocks if block.scores is not None])


def _scored(rows: Rows, probabilities: Tensor) -> Rows:
    (inputs,) = rows.blocks
    return replace(rows, blocks=[replace(inputs, scores=probabilities)])
