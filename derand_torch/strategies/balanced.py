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
            bins = clusters(batch) * cells + compiled.cells(part)
            table += tally(events, bins, clusters.count * cells, part.weight).cpu()
    table = table.view(len(members), clusters.count, cells, -1)
    return compiled.terms(table, whole=compiled.row_counts(rows.labels)).transpose(0, 1)


def _assign(compiled: CompiledProblem, terms: Tensor, weights: Tensor, strict: bool) -> Tensor:
    """Each cluster's member.

    No member is preferred for staying near the ensemble. The search would then offset that member's bias
    with the few clusters that are extreme by chance, and drift more on new rows.
    """
    expected = (terms * weights[:, None]).sum(1, keepdim=True)
    errors = terms - expected
    by_weight = weights.argsort(descending=True, stable=True)  # of members that agree, the heaviest is used
    effects = torch.cat([errors / compiled.term_sizes, compiled.goal(errors) / compiled.goal_size], dim=2)
    finalists = by_weight[cancelling_choices(effects[:, by_weight])]
    if not strict:
        return finalists[0]
    totals = torch.zeros(len(finalists), terms.shape[2], dtype=torch.float64)
    for options, chosen in zip(terms, finalists.T, strict=True):
        totals += options[chosen]
    violations = torch.cat([compiled.violation(some) for some in totals.split(64)])
    allowed = max(0.0, compiled.violation(expected.sum((0, 1))).item())  # the ensemble's own
    return repaired(compiled, terms, finalists[violations.clamp(min=allowed).argmin()], allowed)
