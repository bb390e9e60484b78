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
from derand_torch.strategies.clustering import Space, fit_clusters

_MOVES, _TABU = 400, 5
_WATCHED = 128  # the tightest inequalities, which the search tries not to exceed
_EXCESS_PRICE = 30.0
_NOISE_PRICE = 1.0


@dataclass(frozen=True, kw_only=True)
class Balanced(Strategy):
    """Each cluster of similar rows gets one member, chosen so that the clusters' rate errors cancel."""

    name = "balanced"
    seed: int = 0
    clusters: int = 64
    clustering: str = "tree"

    def fit(self, ensemble: Ensemble, evidence: Evidence) -> Deterministic:
        program, rows, weights = evidence.require_program(self.name), evidence.rows, weights_of(ensemble)
        space = Space(ensemble.members.grid, rows)
        clusters = fit_clusters(self.clustering, space, self.clusters, generator(self.seed, "clusters"))
        terms, noise = _by_cluster(ensemble, program, rows, clusters)
        start = torch.multinomial(ensemble.weights, len(terms), True, generator=generator(self.seed, "draws"))
        member = _search(program, terms, noise, ensemble.weights, start).to(weights.device)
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


def _search(program: Program, terms: Tensor, noise: Tensor, weights: Tensor, member: Tensor) -> Tensor:
    """Tabu search for each cluster's member, from `member`. `terms` is `[clusters, members, terms]`.

    It minimises the squared drift expected on new rows, plus a price on exceeding a constraint by more than
    the ensemble does. The drift has two parts: the errors' sum here, and the noise of rows on which a member
    departs from the ensemble.
    """
    expected = (terms * weights[:, None]).sum(1, keepdim=True)
    errors, levels = terms - expected, program.limits(expected.sum((0, 1)))
    tight = levels.topk(min(_WATCHED, len(levels)))
    drift = torch.cat([errors, program.goal(errors)], dim=2)
    drift = drift[..., drift.abs().amax((0, 1)) > 1e-12]
    effects = torch.cat([drift, program.limits[tight.indices](errors) * _EXCESS_PRICE], dim=2).float()
    # Drift counts on both sides of zero, and an inequality only beyond the room that it has.
    room = torch.cat([drift.new_zeros(drift.shape[2]), -tight.values.clamp(max=0) * _EXCESS_PRICE]).float()
    floor = torch.where(torch.arange(len(room)) < drift.shape[2], -torch.inf, 0.0)
    noise, cluster = (_NOISE_PRICE * noise).float(), torch.arange(len(terms))
    free_from = torch.zeros(len(terms), dtype=torch.long)
    best, least = member.clone(), torch.inf
    for move in range(_MOVES):
        changes, own_noise = effects - effects[cluster, member, None], noise[cluster, member]
        totals = changes + (effects[cluster, member].sum(0) - room)
        energy = torch.maximum(totals, floor).square().sum(2) + (noise - own_noise[:, None] + own_noise.sum())
        if (current := energy[0, member[0]].item()) < least:
            best, least = member.clone(), current
        barred = (changes.abs().sum(2) == 0) | ((free_from > move)[:, None] & (energy >= least))
        if barred.all():
            break
        moved, member_now = divmod(int(energy.masked_fill(barred, torch.inf).argmin()), energy.shape[1])
        member[moved], free_from[moved] = member_now, move + 2 + move % _TABU
    return best
