from dataclasses import dataclass

import torch
from torch import Tensor

from derand_torch.kernels.clusters import Clusters
from derand_torch.kernels.deterministic import ByMember, Deterministic
from derand_torch.kernels.selectors import Shifted
from derand_torch.rates.cells import tally
from derand_torch.rates.compiled import CompiledProblem, events_of
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import FitData, Strategy, generator, weights_of
from derand_torch.strategies.cancelling import cancelling_choices
from derand_torch.strategies.clustering import fit_clusters
from derand_torch.strategies.repair import repaired

_FORMS = 2**18  # evaluated at once


@dataclass(frozen=True, kw_only=True)
class Balanced(Strategy):
    """Each cluster of similar rows gets one member, chosen so that the clusters' rate errors cancel.

    With `strict`, an assignment that meets the constraints on the training rows beats one that drifts less.
    """

    name = "balanced"
    seed: int = 0
    clusters: int = 64
    clustering: str = "tree"
    strict: bool = False

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        compiled = data.require_compiled(self.name)
        rows = data.rows
        weights = weights_of(ensemble)
        space = data.space(ensemble.members)
        clusters = fit_clusters(self.clustering, space, self.clusters, generator(self.seed, "clusters"))
        terms = _terms_by_cluster(ensemble, compiled, rows, clusters)
        member = _assign(compiled, terms, ensemble.weights, self.strict).to(weights.device)
        # The start of a member's interval is a shift that selects it.
        return ByMember(
            ensemble.members, weights, Shifted(clusters, (weights.cumsum(0) - weights)[member], None)
        )


def _terms_by_cluster(
    ensemble: Ensemble, compiled: CompiledProblem, rows: Rows, clusters: Clusters
) -> Tensor:
    """What each cluster adds to the terms under each member: `[clusters, members, terms]`."""
    assert clusters.count
    members = ensemble.members
    cells = compiled.cells.count
    table = torch.zeros(len(members), clusters.count * cells, compiled.events + 1, dtype=torch.float64)
    for inputs, labels in rows:
        for block in inputs.blocks(max(1024, 2**22 // (len(members) * compiled.events))):
            batch = members.project(inputs[block], None, clusters)
            part = labels[block]
            events = events_of(compiled.output, compiled.edges, members(batch), part.y)
            bins = clusters(batch)[:, None] * cells + compiled.cells(part)
            table += tally(events, bins, clusters.count * cells, part.weight).cpu()
    table = table.view(len(members), clusters.count, cells, -1)
    whole = compiled.row_counts(rows.labels)
    return torch.stack([compiled.terms(own, whole) for own in table], dim=1)


def _assign(compiled: CompiledProblem, terms: Tensor, weights: Tensor, strict: bool) -> Tensor:
    """Each cluster's member.

    No member is preferred for staying near the ensemble. The search would then offset that member's bias
    with the few clusters that are extreme by chance, and drift more on new rows.
    """
    expected = weights @ terms
    by_weight = weights.argsort(descending=True, stable=True)  # of members that agree, the heaviest is used
    errors = terms.index_select(1, by_weight).sub_(expected[:, None])
    moving = (terms != terms[:, :1]).flatten(0, 1).any(0)  # most denominators are the same for all members
    of_rates = errors[..., moving] / compiled.term_sizes[moving]
    goal, _ = compiled.tangent(expected.sum(0))
    effects = torch.cat([of_rates, goal(errors) / compiled.goal_size], dim=2)
    finalists = by_weight[cancelling_choices(effects)]
    if not strict:
        return finalists[0]
    places = finalists + torch.arange(len(terms)) * terms.shape[1]
    totals = torch.nn.functional.embedding_bag(places, terms.flatten(0, 1), mode="sum")
    at_once = max(64, _FORMS // max(1, compiled.limits.work))
    violations = torch.cat([compiled.violation(some) for some in totals.split(at_once)])
    allowed = max(0.0, compiled.violation(expected.sum(0)).item())  # the ensemble's own
    return repaired(compiled, terms, finalists[violations.clamp(min=allowed).argmin()], allowed)
