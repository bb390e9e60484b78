from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from derand_torch.kernels.deterministic import Deterministic
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import count_members, count_model
from derand_torch.strategies.balanced import Balanced
from derand_torch.strategies.base import FitData, Strategy, single
from derand_torch.strategies.best_iterate import pool_of
from derand_torch.strategies.hashing import Hashing
from derand_torch.strategies.lsh import LSH
from derand_torch.strategies.threshold import Threshold
from derand_torch.strategies.varbin import VarBin

_CLUSTERS = (16, 64, 256, 1024)
_ROWS_PER_CLUSTER = 4
_MOST_TERMS = 2**25  # of all members on all clusters, which is 256 MB


class _Candidate(NamedTuple):
    name: str
    model: Deterministic
    violation: float
    loss: float


@dataclass(frozen=True, kw_only=True)
class Auto(Strategy):
    """Tries the strategies, the most orderly first, and picks by the constraints and then the objective.

    Objectives within `tolerance` of the stochastic model's count as equally good. It looks at the training
    rows, and at the validation rows if the constraints were tightened on them.
    """

    name = "auto"
    seed: int = 0
    tolerance: float = 0.001

    def fit(self, ensemble: Ensemble, data: FitData) -> Deterministic:
        compiled = data.require_compiled(self.name)
        rows = data.rows
        stochastic = compiled.terms(ensemble.expected(count_members(ensemble.members, compiled, rows)))
        good_loss = compiled.loss(stochastic).item() + self.tolerance
        unavoidable = max(0.0, compiled.violation(stochastic).item())

        def judge(name: str, model: Deterministic) -> _Candidate:
            terms = compiled.terms(count_model(model, compiled, rows))
            return _Candidate(name, model, compiled.violation(terms).item(), compiled.loss(terms).item())

        def shortfall(candidate: _Candidate) -> tuple[float, float]:
            return max(candidate.violation, unavoidable), max(candidate.loss, good_loss)

        terms_per_cluster = len(ensemble.members) * len(stochastic)
        most_clusters = min(len(rows) // _ROWS_PER_CLUSTER, _MOST_TERMS // terms_per_cluster)
        tried = [judge("one snapshot", _best_snapshot(ensemble, data, compiled))]
        for name, strategy in self._strategies(most_clusters):
            if shortfall(tried[-1]) == (unavoidable, good_loss):
                break
            tried.append(judge(name, strategy.fit(ensemble, data)))
        # A lone snapshot may be a constant: it meets any parity, but keeps nothing of the ensemble.
        if len(tried) > 1 and tried[0].loss > max(each.loss for each in tried[1:]) + self.tolerance:
            tried = tried[1:]
        chosen = min(tried, key=shortfall)

        passing = sum(candidate.violation <= 0 for candidate in tried)
        smoothed = "" if data.counted_rows is None else "smoothed "
        counted = f"{passing} of {len(tried)} candidates met the {smoothed}constraints"
        if shortfall(chosen) == (unavoidable, good_loss):
            reason = "it is the most orderly kind that does as well as the ensemble"
        elif passing:
            reason = f"{counted}, and it has the best objective of those"
        else:
            reason = f"{counted}, and it came closest"
        chosen.model.origin = {"chose": chosen.name, "note": f"chose {chosen.name}: {reason}"}
        return chosen.model

    def _strategies(self, most_clusters: int) -> Iterator[tuple[str, Strategy]]:
        """In falling order of orderliness, so none need be tried after one that is good enough."""
        yield "threshold", Threshold()
        for count in _CLUSTERS:
            if count <= max(_CLUSTERS[0], most_clusters):
                yield f"balanced with {count} clusters", Balanced(seed=self.seed, clusters=count, strict=True)
        for strategy in (LSH, VarBin, Hashing):
            yield strategy.name, strategy(seed=self.seed)


def _best_snapshot(ensemble: Ensemble, data: FitData, compiled: CompiledProblem) -> Deterministic:
    pool = pool_of(ensemble, data, "auto")
    return single(pool.members, compiled.best_alone(pool.terms))
