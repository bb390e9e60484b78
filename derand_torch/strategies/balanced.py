from dataclasses import dataclass

import torch
from torch import Tensor

from derand_torch.kernels.clusters import Clusters
from derand_torch.kernels.deterministic import ByMember, Deterministic
from derand_torch.kernels.selectors import Shifted
from derand_torch.rates.cells import tally
from derand_torch.rates.program import Program, events_of
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows
from derand_torch.strategies.base import Evidence, Strategy, generator, weights_of
from derand_torch.strategies.cancelling import cancelling_choices
from derand_torch.strategies.clustering import Space, fit_clusters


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

    def fit(self, ensemble: Ensemble, evidence: Evidence) -> Deterministic:
        program, rows, weights = evidence.require_program(self.name), evidence.rows, weights_of(ensemble)
        space = Space(ensemble.members.grid, rows)
        clusters = fit_clusters(self.clustering, space, self.clusters, generator(self.seed, "clusters"))
        terms, noise = _by_cluster(ensemble, program, rows, clusters)
        member = _assign(program, terms, noise, ensemble.weights, self.strict).to(weights.device)
        # The start of a member's interval is a shift that selects it.
        return ByMember(
            ensemble.members, weights, Shifted(clusters, (weights.cumsum(0) - weights)[member], None)
        )


def _by_cluster(
    ensemble: Ensemble, program: Program, rows: Rows, clusters: Clusters
) -> tuple[Tensor, Tensor]:
    """What each cluster adds under each member: to the terms, and to their variance on new rows."""
    assert clusters.count
    members, cells, census = ensemble.members, program.cells.count, program.census(rows.labels)
    leverage = program.leverage(census).to(members.source.device)
    table = torch.zeros(len(members), clusters.count * cells, program.events + 1, dtype=torch.float64)
    noise = torch.zeros(len(members), clusters.count, dtype=torch.float64)
    for inputs, labels in rows:
        for block in inputs.blocks(max(1024, 2**22 // (len(members) * program.events))):
            view, part = members.view(inputs[block], None, clusters), labels[block]
            events = events_of(program.output, program.edges, members(view), part.y)
            cluster, cell = clusters(view), program.cells(part)
            table += tally(events, cluster * cells + cell, clusters.count * cells, part.weight).cpu()
            deviation = events - ensemble.expected(events.transpose(0, 1))[:, None]
            squares = (deviation.square() * leverage[cell, None]).sum(2, keepdim=True)
            noise += tally(squares, cluster, clusters.count, part.weight)[..., 0].cpu()
    terms = program.terms(table.view(len(members), clusters.count, cells, -1), whole=census)
    return terms.transpose(0, 1), noise.T


def _assign(program: Program, terms: Tensor, noise: Tensor, weights: Tensor, strict: bool) -> Tensor:
    """Each cluster's member, given `terms` `[clusters, members, terms]` and `noise` `[clusters, members]`.

    The aim is the least squared drift on new rows: the sum of the errors here, plus the noise from rows on
    which a member departs from the ensemble.
    """
    errors = terms - (terms * weights[:, None]).sum(1, keepdim=True)
    by_weight = weights.argsort(descending=True, stable=True)  # of members that agree, the heaviest is used
    effects = torch.cat([errors, program.goal(errors)], dim=2)[:, by_weight]
    finalists = by_weight[cancelling_choices(effects, _steadied(noise, weights)[:, by_weight])]
    if not strict:
        return finalists[0]
    totals = torch.zeros(len(finalists), terms.shape[2], dtype=torch.float64)
    for options, chosen in zip(terms, finalists.T, strict=True):
        totals += options[chosen]
    violations = torch.cat([program.violation(some) for some in totals.split(64)])
    return finalists[violations.clamp(min=0).argmin()]


def _steadied(noise: Tensor, weights: Tensor) -> Tensor:
    """Pull each estimate halfway to its member's overall noise, shared out over the clusters.

    A cluster holds few rows of a small group, and the search would seek out those that look quiet by chance.
    """
    of_cluster = noise @ weights
    share = (of_cluster / of_cluster.sum().clamp(min=1e-300) + 1 / len(noise)) / 2
    return (noise + share[:, None] * noise.sum(0)) / 2
