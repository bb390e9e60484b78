"""Candidates that are linear heads on cell probabilities. The best head for some costs has them as weights.

A head is `[width, probabilities + 1]`: integer weights, and then the offset.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from derand_torch.fitting.boosted.estimate import Estimate, with_expected_labels
from derand_torch.fitting.boosted.probabilities import Cells, FoldedScorer, ScorerRecipe
from derand_torch.fitting.boosted.smoothing import cell_sizes, smoothed
from derand_torch.fitting.thresholds import Found
from derand_torch.kernels.heads import WEIGHT_BITS, WHOLE, CellProbabilities, Heads
from derand_torch.kernels.members import Members
from derand_torch.kernels.projection import Grid
from derand_torch.rates import held_out
from derand_torch.rates.cells import ROWS
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.best_response import Responses, best_responses, class_mean_responses
from derand_torch.solvers.cuts import Cuts, best_cut, bounds_ratio, is_worth_every_cut
from derand_torch.solvers.ensemble import Pool
from derand_torch.solvers.mixing import best_mixture
from derand_torch.solvers.rows import Rows, count_members
from derand_torch.strategies.base import FitData

_MANY_ROWS = 5_000  # in every cell. With so many, the counted rates are as good as any estimate
_EXPECTED_ROWS = 2_048  # on which the objective is estimated


@dataclass(frozen=True)
class Scored:
    """All that a search needs and that the limits' values do not affect.

    Attributes:
        rows: The training rows with their probabilities.
        out_of_fold: Gives the same rows as scored by trees that have not seen them.
    """

    model: FoldedScorer
    cells: Cells
    rows: Rows
    out_of_fold: Callable[[], Rows]


def fit_heads(
    data: FitData, recipe: ScorerRecipe, *, smoothing: bool, of_label: Tensor | None = None
) -> Found:
    return search_heads(score_rows(data, recipe, of_label=of_label), data, smoothing=smoothing)


def score_rows(
    data: FitData, recipe: ScorerRecipe, *, model: FoldedScorer | None = None, of_label: Tensor | None = None
) -> Scored:
    """Fit the scorer, unless its `model` is given.

    `of_label` `[rows, classes]` stands in for the label model on the training rows. It is for a
    model that is outside torch, or that knows those rows too well.
    """
    cells = Cells(data.require_compiled("Boosting"), data.rows)
    folded = model or recipe.fit(cells)
    scorer = folded.scorer
    own, of_group = scorer.factors(cells.x)
    label_probabilities = own if of_label is None else cells.alike(of_label[cells.order])
    if scorer.label is not None:
        scorer = scorer.replace(odds=cells.odds_for(label_probabilities))

    @cache
    def out_of_fold() -> Rows:
        unseen_label, unseen_group = folded.out_of_fold(cells)
        unseen_label = unseen_label if of_label is None else label_probabilities
        return _scored(cells.rows, scorer.joined(unseen_label, unseen_group))

    rows = _scored(cells.rows, scorer.joined(label_probabilities, of_group))
    return Scored(replace(folded, scorer=scorer), cells, rows, out_of_fold)


def search_heads(scored: Scored, data: FitData, *, smoothing: bool) -> Found:
    """The heads for the problem of `data`. The first is the label model's own answer."""
    compiled = data.require_compiled("Boosting")
    cells = scored.cells
    data = replace(data, rows=scored.rows, get_validation=scored.out_of_fold, validation_repeats_rows=True)
    has_trees = scored.model.scorer.label is None or cells.groups > 1
    is_estimated = smoothing and has_trees and cell_sizes(compiled, cells.labels).min() < _MANY_ROWS

    if not len(compiled.goal):
        rows = scored.out_of_fold() if is_estimated else scored.rows
        respond = _Responder(compiled, rows, cells.places(compiled, cells.examples))
        responses, weights = class_mean_responses(compiled, respond.row_counts, respond)
        pool, multipliers = _pool(compiled, scored, responses)
        return Found(replace(pool, weights=pad(weights, (1, 0))), data, multipliers)

    widen = partial(_widened, compiled, scored)
    # A floor on precision alone asks for a cut of the score, and gets the best one on the user's rows.
    if is_estimated and not (cells.groups == 1 and bounds_ratio(compiled)):
        copies = _copies(compiled, scored)
        estimate = Estimate.of(compiled, copies)
        examples = held_out.stacked(*[cells.examples] * len(copies))
        responses = _search(estimate.compiled, scored, estimate.rows, examples, estimate.give)
        pool, multipliers = _pool(compiled, scored, responses)
        plain = count_members(pool.members.subset(torch.tensor([0])), estimate.compiled, estimate.rows)
        margins = estimate.margins(torch.cat([estimate.compiled.terms(plain), responses.terms]))
        if margins.compiled.violation(best_mixture(margins.compiled, margins.terms) @ margins.terms) <= 0:
            return Found(replace(pool, unseen=copies[1], estimate=margins), data, multipliers, widen)

    pool, multipliers = _pool(compiled, scored, _search(compiled, scored, scored.rows, cells.examples))
    unseen = scored.out_of_fold() if is_estimated else None
    return Found(replace(pool, unseen=unseen), data, multipliers, widen)


def _widened(
    compiled: CompiledProblem, scored: Scored, pool: Pool, tightened: CompiledProblem, rows: Rows
) -> Pool:
    examples = held_out.stacked(scored.cells.examples, scored.cells.examples)
    found = _search(tightened, scored, rows, examples).parameters
    wider = _counted(compiled, scored, torch.cat([heads_of(pool.members), found]))
    return replace(wider, unseen=pool.unseen)


def _copies(compiled: CompiledProblem, scored: Scored) -> list[Rows]:
    """Those that `estimate` describes."""
    cells = scored.cells
    unseen = scored.out_of_fold()
    if cells.groups > 1 and not (cells.overlap or compiled.cells.strata):
        unseen = smoothed(unseen, compiled, probabilities_of(unseen), compiled.cells(cells.examples))
    # A user's probabilities may be far from true, and ours are not those within a group.
    goal = compiled.goal.index[compiled.goal.index >= 0] % len(compiled.rates)
    names_columns = any(compiled.rates[i].where or compiled.rates[i].reference for i in goal.unique())
    if scored.model.scorer.label is not None or cells.classes > 2 or names_columns:
        return [scored.rows, unseen]
    positive = probabilities_of(scored.rows)[:, cells.groups :].double().sum(1) / WHOLE
    sample = torch.arange(0, len(positive), -(-len(positive) // _EXPECTED_ROWS))
    return [scored.rows, unseen, with_expected_labels(scored.rows, positive.clamp(max=1), sample)]


def _search(
    compiled: CompiledProblem, scored: Scored, rows: Rows, examples: Labels, give: Tensor | None = None
) -> Responses:
    respond = _Responder(compiled, rows, scored.cells.places(compiled, examples))
    found = best_responses(compiled, respond.row_counts, respond, give)
    if compiled.output.width > 1 or not is_worth_every_cut(compiled, found.terms):
        return found
    head = _plain_head(compiled, scored.model.scorer)
    edge, terms = best_cut(compiled, respond.probabilities @ head[0, :-1], respond.labels)
    head[0, -1] = -edge
    return found.with_member(head, terms)


def _pool(compiled: CompiledProblem, scored: Scored, responses: Responses) -> tuple[Pool, Tensor]:
    """The plain head and the `responses`, as counted on the training rows; and each one's multipliers."""
    heads = torch.cat([_plain_head(compiled, scored.model.scorer)[None], responses.parameters])
    return _counted(compiled, scored, heads), pad(responses.multipliers, (0, 0, 1, 0))


def _counted(compiled: CompiledProblem, scored: Scored, heads: Tensor) -> Pool:
    members = _members(compiled, scored.model.scorer, heads, scored.cells.x)
    return Pool.of(members, compiled.terms(count_members(members, compiled, scored.rows)))


class _Responder:
    """Gives the best head for costs. `places` has the cell of each probability, in each copy of the rows."""

    def __init__(self, compiled: CompiledProblem, rows: Rows, places: Tensor) -> None:
        self.compiled = compiled
        self.labels = rows.labels
        self.probabilities = probabilities_of(rows).double()
        self.places = places
        self.cells = compiled.cells(self.labels)
        self.row_counts = compiled.row_counts(self.labels)

    def __call__(self, costs: Tensor) -> tuple[Tensor, Tensor]:
        head = _whole_heads(pad(-costs[self.places].sum(0).T, (0, 1)))
        weight = head[:, :-1]
        if self.compiled.output.kind == "multiclass":
            decisions = (self.probabilities @ weight.T).argmax(1, keepdim=True)
            return head, self.compiled.table(decisions, self.labels)[0]
        # The probabilities rank the rows; the threshold that is best for the counted costs is searched for.
        count = self.compiled.cells.count
        cuts = (
            Cuts(scores, self.cells, count, self.labels.weight) for scores in weight @ self.probabilities.T
        )
        edges, accepted = zip(*map(Cuts.cheapest, cuts, costs.T), strict=True)
        head[:, -1] = -torch.stack(edges)
        return head, torch.stack([*accepted, self.row_counts[:, ROWS]], dim=1)


def _whole_heads(heads: Tensor) -> Tensor:
    """Each scaled and rounded to the integers that the kernel takes."""
    largest = heads[..., :-1].abs().amax((-2, -1), keepdim=True)
    return (heads / torch.where(largest > 0, largest, 1) * 2**WEIGHT_BITS).round()


def heads_of(members: Members) -> Tensor:
    assert isinstance(members.bank, Heads)
    return torch.cat([members.bank.weight[members.source].double(), members.offsets[..., None]], dim=2)


def _plain_head(compiled: CompiledProblem, scorer: CellProbabilities) -> Tensor:
    """The likeliest label, by the label model's own probabilities."""
    by_label = torch.diag(1 / scorer.odds).repeat_interleave(scorer.groups, dim=1)
    if compiled.output.kind == "binary":
        by_label = by_label.diff(dim=0).expand(compiled.output.width, -1)
    return _whole_heads(pad(by_label, (0, 1)))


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
