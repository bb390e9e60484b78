"""How far a deterministic model's rates can be from its ensemble's (Cotter, Narasimhan and Gupta, 2019).

The theorems are applied with the given rows as the population. So the bounds are exact for the drift on those
rows, and are estimates for the population that the rows came from.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from derand_torch.guarantees.measured import is_rate
from derand_torch.guarantees.occam import redrawn_level
from derand_torch.guarantees.units import row_counts
from derand_torch.guarantees.verdicts import known
from derand_torch.kernels.deterministic import ByMember, Deterministic, Vote, whole_weights
from derand_torch.kernels.hashing import RANGE, fingerprint
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.selectors import Hashed, RandomlyShifted, Selector
from derand_torch.rates.class_means import MEANS, ClassMean
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.counting import events_of
from derand_torch.rates.labels import Labels
from derand_torch.solvers.ensemble import Ensemble
from derand_torch.solvers.rows import Rows, count_members, count_model
from derand_torch.strategies.base import FitData, generator
from derand_torch.strategies.hashing import hashes_of
from derand_torch.strategies.trial import Trial

MOST_ROWS = 100_000
_EVENTS = 2**21  # held at once
_NO_ROWS = "It needs the rows on which the strategy tested its draws."
_TOO_FEW = (
    "It ranks the model among fresh draws that meet the constraints as it does, and too few were found."
)


@dataclass(frozen=True)
class RateDrift:
    """`bias` and `deviation` bound the drift's mean and standard deviation over draws of the hash."""

    name: str
    observed: float | None
    unavoidable: float | None  # Theorem 1: any model drifts this far in some metric on this rate's rows
    bound: float | None
    bias: float | None
    deviation: float | None


@dataclass(frozen=True)
class Drift:
    """`observed` is `drift_between` the model and its ensemble. The bounds on it are taken on `rows` rows."""

    theorem: str | None
    confidence: float | None
    rows: int
    observed: float | None
    bound: float | None  # from the theorem
    usable_bound: float | None  # by rank among the fresh draws
    fresh_draws: int
    rates: list[RateDrift]


@dataclass(frozen=True)
class Advice:
    """Estimates of how many equally full clusters keep every rate's drift within `tolerance`."""

    tolerance: float
    guaranteed: int  # for the bound of Theorems 3 and 4
    typical: int  # for one standard deviation


def drift_between(compiled: CompiledProblem, terms: Tensor, reference: Tensor) -> Tensor:
    """The largest change `[...]` in the objective or in a constrained rate that has rows."""
    changes = (compiled.values(terms) - compiled.values(reference))[..., _constrained(compiled)]
    objective = compiled.loss(terms) - compiled.loss(reference)
    return torch.cat([changes, objective[..., None]], -1).abs().nan_to_num(0.0).amax(-1)


def _constrained(compiled: CompiledProblem) -> Tensor:
    return torch.isin(torch.arange(len(compiled.rates)), compiled.limits.index)


class EnsembleOnRows:
    """An ensemble on some rows. Its arrays have one entry for each row and each rate that counts that row."""

    def __init__(self, ensemble: Ensemble, compiled: CompiledProblem, rows: Rows) -> None:
        self.ensemble = ensemble
        self.compiled = compiled
        self.rows = rows.thinned(MOST_ROWS)
        self._is_thinned = len(self.rows) < len(rows)
        self._whole_terms = self._terms(rows)
        self._thinned_terms = self._terms(self.rows) if self._is_thinned else self._whole_terms
        labels = self.rows.labels
        count = len(compiled.rates)
        events = self.rows.each(self._expected_events).cpu().numpy()
        weight = np.ones(len(events)) if labels.weight is None else labels.weight.cpu().numpy()
        counts = row_counts(compiled, labels, events)
        above = counts[:, :count]
        below = counts[:, count : 2 * count]
        totals = below.T @ weight
        with np.errstate(invalid="ignore"):
            self.values = (above.T @ weight) / totals
        zero_one = [rate.definition.binomial and not rate.definition.ratio for rate in compiled.rates]
        self.covered = np.array(zero_one) & (totals > 0)

        entries = below.tocoo()
        counted = self.covered[entries.col] & (entries.data > 0.5)
        self.row = entries.row[counted]
        self.rate = entries.col[counted]
        self.mass = weight[self.row] / totals[self.rate]
        loss = above[self.row, self.rate].clip(0, 1) if counted.any() else np.zeros(0)
        self.variance = loss * (1 - loss)  # f(1 − f), for any loss that is 0 or 1
        likeliest = (
            np.maximum(events, 1 - events) if compiled.output.kind == "binary" else events.max(1)[:, None]
        )
        heads = np.array([rate.head or 0 for rate in compiled.rates])
        self.likeliest = likeliest[self.row, heads[self.rate]]
        self.unavoidable = self._lower_bound()

    def drift(
        self, model: Deterministic, table: Tensor, delta: float, data: FitData | None = None
    ) -> tuple[Drift, dict[str, str]]:
        """Also returns each bound that is left out, and why.

        `table` is the model's on all rows, and `data` is what its strategy saw.
        """
        whole = drift_between(self.compiled, self.compiled.terms(table), self._whole_terms).item()
        if self._is_thinned:
            table = count_model(model, self.compiled, self.rows)
        observed = np.abs(self.compiled.values(self.compiled.terms(table)).numpy() - self.values)
        bound = bias = deviation = np.full(len(observed), np.nan)
        theorem = None
        confidence = None
        reason = _not_blind(model, self.ensemble) or self._not_covered(model)
        if reason is None and isinstance(model, Vote):
            theorem = "Theorem 2 (thresholding)"
            confidence = 1.0
            bound = self._mean(1 - self.likeliest)
        elif reason is None:
            hashed = isinstance(model.selector, Hashed)
            theorem = "Theorem 3 (hashing)" if hashed else "Theorem 4 (VarBin)"
            confidence = 1 - delta
            rounding = 1 / (2 * RANGE) if hashed else 0.0
            bias = np.where(self.covered, rounding, np.nan)
            deviation = self._deviation(model, rounding)
            level = redrawn_level(model.origin, delta)
            bound = (bias + math.sqrt(self.covered.sum() / level) * deviation).clip(max=1)
        numbers = np.stack([observed, self.unavoidable, bound, bias, deviation], axis=1).tolist()
        rates = [
            RateDrift(str(rate), *map(known, each))
            for rate, each in zip(self.compiled.rates, numbers, strict=True)
        ]
        left_out = {"upper bound on drift": reason} if reason else {}
        fresh = torch.zeros(0)
        if isinstance(model, ByMember) and not _not_blind(model, self.ensemble):
            fresh = self._fresh_drifts(model, data, delta)
            confidence = 1 - delta
            if bound_by_rank(fresh, delta) is None:
                left_out["usable bound on drift"] = _TOO_FEW if data else _NO_ROWS
        usable = bound_by_rank(fresh, delta)
        overall = known(self._overall(torch.from_numpy(bound)))
        return Drift(theorem, confidence, len(self.rows), whole, overall, usable, len(fresh), rates), left_out

    def advice(self, tolerance: float, delta: float) -> Advice | None:
        """With C equally full clusters, the variance of Lemmas 1 and 3 is the mean of f(1 − f), over C."""
        if not self.covered.any():
            return None
        typical = np.nanmax(self._mean(self.variance)) / tolerance**2
        guaranteed = typical * self.covered.sum() / delta
        return Advice(tolerance, max(1, math.ceil(guaranteed)), max(1, math.ceil(typical)))

    def _not_covered(self, model: Deterministic) -> str | None:
        if not self.covered.any():
            return "The theorems cover none of this problem's rates."
        if isinstance(model, Vote) and self.compiled.output.kind == "regression":
            return "Theorem 2 is about votes, and in regression the members are averaged."
        return None

    def _terms(self, rows: Rows) -> Tensor:
        tables = count_members(self.ensemble.members, self.compiled, rows)
        return self.compiled.terms(self.ensemble.expected(tables))

    def _fresh_drifts(self, model: ByMember, data: FitData | None, delta: float) -> Tensor:
        if not (selectors := fresh_selectors(model, data, delta)):
            return torch.zeros(0)
        trial = Trial(model, self.compiled, self.rows)
        tables = torch.stack([trial.table(selector) for selector in selectors])
        return drift_between(self.compiled, self.compiled.terms(tables), self._thinned_terms)

    def _overall(self, bounds: Tensor) -> float:
        """The bound on the drift that follows from each rate's. It is NaN if a rate that counts has none."""
        compiled = self.compiled
        values = torch.from_numpy(self.values)
        bounds = torch.where(values.isnan(), 0.0, bounds)
        if isinstance(objective := compiled.problem.objective, ClassMean):
            moved = (values + torch.tensor([[-1], [0], [1]]) * bounds).clamp(0, 1)
            reach = MEANS[objective.name](moved[:, compiled.class_rates]).diff()
        else:
            varies = is_rate(compiled, compiled.goal)
            parts = compiled.goal.weight.abs() * bounds[compiled.goal.index * varies]
            reach = torch.where(varies, parts, 0.0).sum(1)
        return torch.cat([bounds[_constrained(compiled)], reach]).max().item()

    def _expected_events(self, inputs: Inputs, labels: Labels) -> Tensor:
        members = self.ensemble.members
        compiled = self.compiled
        weights = (
            whole_weights(self.ensemble.weights).to(labels.y.device).double() / RANGE
        )  # as models use them
        blocks = [
            weights
            @ events_of(compiled.output, compiled.edges, members(members.project(inputs[b])), labels.y[b])
            for b in inputs.blocks(max(256, _EVENTS // (len(members) * compiled.events)))
        ]
        return torch.cat(blocks)

    def _mean(self, values: np.ndarray) -> np.ndarray:
        means = np.bincount(self.rate, self.mass * values, minlength=len(self.covered))
        return np.where(self.covered, means, np.nan)

    def _sums(self, cluster: Tensor, values: np.ndarray | float) -> sparse.csr_array:
        """Mass times `values`, summed into `[clusters, rates]`."""
        number = cluster.cpu().unique(return_inverse=True)[1].numpy()
        shape = (number.max() + 1, len(self.covered))
        return sparse.csr_array((self.mass * values, (number[self.row], self.rate)), shape)

    def _deviation(self, model: Deterministic, rounding: float) -> np.ndarray:
        """Lemmas 1 and 3: the root of Σ_c P(c)² · E[1/2k + f(1 − f) | c]."""
        cluster = self.rows.each(lambda inputs, labels: model.explanation(inputs, labels.key).cluster)
        products = self._sums(cluster, 1.0) * self._sums(cluster, rounding + self.variance)
        return np.where(self.covered, np.sqrt(products.sum(0)), np.nan)

    def _lower_bound(self) -> np.ndarray:
        """Theorem 1: the largest P(x) · min(f(x), 1 − f(x)). Rows with equal inputs and key are one x."""
        if self.compiled.output.kind == "regression":
            return np.full(len(self.covered), np.nan)

        def identity(inputs: Inputs, labels: Labels) -> Tensor:
            read = fingerprint(self.ensemble.members.project(inputs).inputs.tensors())
            return (
                read if labels.key is None else fingerprint([torch.stack([read, labels.key.long()], dim=1)])
            )

        sums = self._sums(self.rows.each(identity), np.minimum(self.likeliest, 1 - self.likeliest))
        return np.where(self.covered, sums.max(0).toarray().ravel(), np.nan)


def _not_blind(model: Deterministic, ensemble: Ensemble) -> str | None:
    """Why the model is neither the ensemble's vote nor a draw whose choice can be paid for."""
    if isinstance(model, Vote):
        if model.members is ensemble.members:
            return None
        return "The theorems are about the whole ensemble, and this model is a single member."
    if not (model.origin.get("independent_draw") or "redraws" in model.origin):
        return "The bounds are about random draws, and this model was chosen by looking at data."
    return None


_ABOVE = 3  # fresh draws at or above the bound. More would steady it, and cost more.
_FEWEST_DRAWS = 128
_MOST_DRAWS = 2048
_WORK = 2**25  # decisions and inequalities that the search for passing draws may evaluate


def fresh_selectors(model: ByMember, data: FitData | None, delta: float) -> list[Selector]:
    """Drawn as the model's own was. `data` is what its strategy saw.

    A strict model is the first draw that passed a test, and so is each of these. How many are found depends
    only on which draws pass, and not on their drift.
    """
    wanted = math.ceil(round(_ABOVE / delta, 6)) - 1
    draws = _draws(model.selector)
    if "redraws" not in model.origin:
        return list(islice(draws, wanted))
    if data is None or model.origin["redraws"]["miss"]:
        return []
    compiled = data.require_compiled("strict")
    trial = Trial(model, compiled, data.rows)
    most = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _WORK // trial.work))
    return list(islice((each for each in islice(draws, most) if trial.violation(each) <= 0), wanted))


def bound_by_rank(fresh: Tensor, delta: float) -> float | None:
    """What one more exchangeable value exceeds with probability at most `delta`; None if too few are known.

    >>> bound_by_rank(torch.arange(1.0, 40), 0.05), bound_by_rank(torch.arange(1.0, 19), 0.05)
    (38.0, None)
    """
    above = math.floor(round(delta * (len(fresh) + 1), 6))
    return fresh.sort().values[-above].item() if above else None


def _draws(selector: Selector) -> Iterator[Selector]:
    """Seeded by the selector's own numbers, so that one unlucky set of draws is not every model's."""
    if isinstance(selector, Hashed):
        random = generator(int(selector.hash_keys[0]), "fresh draws")
        return (hashes_of(selector.clusters)(random) for _ in count())
    if isinstance(selector, RandomlyShifted):
        random = generator(int(selector.shifts[0]), "fresh draws")
        shape = selector.shifts.shape
        return (selector.replace(shifts=torch.randint(RANGE, shape, generator=random)) for _ in count())
    return iter(())
